"""A TFLite model. Editing one takes the schema that comes with LiteRT."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import flatbuffers
import numpy as np

from twinfer.errors import ModelError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, TensorType
from twinfer.importers.arguments import Arguments
from twinfer.importers.files import Fetch, read_content, read_external
from twinfer.importers.from_tflite import control_flow, variables
from twinfer.importers.from_tflite.flatbuffer import TfliteFile
from twinfer.importers.from_tflite.reader import read_tflite
from twinfer.importers.limits import default_limits
from twinfer.importers.translation import blaming
from twinfer.importers.wiring import in_order
from twinfer_harness.runtimes.base import TFLITE
from twinfer_harness.runtimes.files.base import ModelFile
from twinfer_harness.runtimes.registry import home_runtime

_OMITTED = -1


class TfliteModel(ModelFile):
    """One signature of a file. Once cut, that is its first subgraph, which is what runs."""

    suffix = TFLITE

    def __init__(self, content: bytes, fetch: Fetch, signature: str | None = None) -> None:
        self._content, self._fetch, self._signature = content, fetch, signature
        with blaming("the TFLite model is truncated or damaged"):
            self._graph = TfliteFile(content, fetch, default_limits()).main(signature)
        self.nodes = in_order(self._graph.nodes)
        self.inputs, self.outputs = self._graph.inputs, self._graph.outputs
        self.has_variables = any(node.kind in variables.KINDS for node in self.nodes) or any(
            tensor.obstacle == "variable" for tensor in self._graph.tensors.values()
        )

    @classmethod
    def at(cls, path: Path, signature: str | None) -> Self:
        try:
            content = read_content(path, default_limits())
            model = cls(content, partial(read_external, path.absolute()), signature)
        except ModelError as error:
            raise ModelError(f"{path}: {error}") from None
        model.path, model.has_other_signatures = path, bool(model._graph.signature.left_out)
        return model

    def read(self, inputs: Mapping[str, Array]) -> Network:
        return read_tflite(
            self._content,
            {name: x.shape for name, x in inputs.items()},
            Arguments(inputs),
            limits=default_limits(),
            fetch=self._fetch,
            signature=self._signature,
            every_tensor=True,
        )

    def content(self, producer: str = "") -> bytes:
        if not producer:
            return self._content
        model = copy.copy(self._unpacked)
        model.description = producer
        return _packed(model)

    def cut(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        types: Mapping[str, TensorType],
        frozen: Mapping[str, Array],
        fixes_shapes: bool,
    ) -> Self:
        schema, old = _schema(), self._unpacked
        key = self._graph.signature.key
        chosen = (
            x for x in old.signatureDefs or () if x.signatureKey.decode("utf-8", "replace") == key
        )
        source = old.subgraphs[next((x.subgraphIndex for x in chosen), 0)]
        names = list(self._graph.tensors)
        operators = dict(zip(map(id, self._graph.nodes), source.operators))
        # An assignment has no result, so nothing would show that it is needed.
        nodes = self.nodes if self.has_variables else self.needed({*inputs, *frozen}, outputs)
        calls = any(node.kind in ("CALL_ONCE", *control_flow.LOWERINGS) for node in nodes)

        model, graph = schema.ModelT(), schema.SubGraphT()
        model.version, model.subgraphs = old.version, [graph, *(old.subgraphs[1:] if calls else ())]
        model.buffers = list(old.buffers) if calls else [schema.BufferT()]
        model.operatorCodes = list(old.operatorCodes) if calls else []
        graph.tensors, graph.operators = [], []
        positions: dict[int, int] = {_OMITTED: _OMITTED}

        def position(index: int) -> int:
            if index not in positions:
                name, tensor = names[index], copy.copy(source.tensors[index])
                tensor.name, data = name, self._data(tensor)
                if name in frozen:
                    data = np.frombuffer(frozen[name].tobytes(), np.uint8)
                tensor.buffer = tensor.externalBuffer = 0
                if data is not None:
                    tensor.buffer = len(model.buffers)
                    model.buffers.append(schema.BufferT())
                    model.buffers[-1].data = data
                if name in types and (fixes_shapes or name in frozen):
                    tensor.shape, tensor.shapeSignature = list(types[name].shape), None
                positions[index] = len(graph.tensors)
                graph.tensors.append(tensor)
            return positions[index]

        indices = {name: index for index, name in enumerate(names)}
        graph.inputs = [position(indices[name]) for name in inputs]
        for node in nodes:
            operator = copy.copy(operators[id(node)])
            for role in "inputs", "outputs", "intermediates":
                if (tensors := getattr(operator, role)) is not None:
                    setattr(operator, role, [position(int(index)) for index in tensors])
            code = old.operatorCodes[operator.opcodeIndex]
            if code not in model.operatorCodes:
                model.operatorCodes.append(code)
            operator.opcodeIndex = model.operatorCodes.index(code)
            graph.operators.append(operator)
        graph.outputs = [position(indices[name]) for name in outputs]
        return type(self)(_packed(model), self._fetch)

    @cached_property
    def _unpacked(self) -> Any:
        model = _schema().ModelT.InitFromPackedBuf(self._content)
        for buffer in model.buffers or ():
            if buffer.offset > 1:  # A large model keeps its weights behind the flatbuffer.
                buffer.data = np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        return model

    def _data(self, tensor: Any) -> Array | None:
        model = self._unpacked
        for entry in model.externalBuffers or ():
            if tensor.externalBuffer and entry.id == tensor.externalBuffer:
                location = model.externalBufferGroups[entry.group].name.decode()
                return np.frombuffer(self._fetch(location, entry.offset, entry.length), np.uint8)
        data: Array | None = model.buffers[tensor.buffer].data if tensor.buffer else None
        return data


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _schema() -> Any:
    home_runtime(TFLITE).require_installed()
    from ai_edge_litert import schema_py_generated

    return schema_py_generated
