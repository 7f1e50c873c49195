"""An ONNX model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import onnx
from onnx import helper, numpy_helper

from twinfer.graph.network import Network
from twinfer.graph.types import Array, TensorType
from twinfer.importers import read_model
from twinfer.importers.from_onnx.node import OnnxNode, initializers
from twinfer.importers.from_onnx.reader import optional_inputs
from twinfer.importers.wiring import in_order
from twinfer_harness.runtimes.base import ONNX
from twinfer_harness.runtimes.files.base import ModelFile

_FIRST_IR_WITH_BARE_CONSTANTS = 4
_LARGEST_INLINE = 2**31 - 2**27
"""Protobuf stops at 2 GiB, so more bytes of weights than this go into a file of their own."""


class OnnxModel(ModelFile):
    suffix = ONNX
    nodes: Sequence[OnnxNode]

    def __init__(self, proto: onnx.ModelProto, path: Path | None = None) -> None:
        self.proto, self.path = proto, path
        self.nodes = in_order([OnnxNode.of(node, 0) for node in proto.graph.node])
        weights = initializers(proto.graph)
        self.inputs = [entry.name for entry in proto.graph.input if entry.name not in weights]
        self.outputs = [entry.name for entry in proto.graph.output]

    def read(self, inputs: Mapping[str, Array]) -> Network:
        shapes = {name: x.shape for name, x in inputs.items()}
        return read_model(self.proto, shapes, every_tensor=True, inputs=inputs)

    def cut(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        types: Mapping[str, TensorType],
        frozen: Mapping[str, Array],
        fixes_shapes: bool,
    ) -> Self:
        old = self.proto.graph
        nodes = self.needed({*inputs, *frozen}, outputs)
        used = {*outputs, *(name for node in nodes for name in node.inputs)}
        stored = used.difference(inputs, frozen)
        declared: dict[str, onnx.ValueInfoProto] = {
            entry.name: entry for entry in (*old.value_info, *old.output, *old.input)
        }
        ends = {entry.name for entry in (*old.input, *old.output)}

        def described(name: str) -> onnx.ValueInfoProto:
            if name in ends and not (fixes_shapes and name in types):
                return declared[name]
            if name not in types:
                return onnx.ValueInfoProto(name=name)
            kind = declared[name].type.tensor_type.elem_type if name in declared else 0
            kind = kind or helper.np_dtype_to_tensor_dtype(types[name].dtype)
            return helper.make_tensor_value_info(name, kind, types[name].shape)

        model = onnx.ModelProto(
            ir_version=max(self.proto.ir_version, _FIRST_IR_WITH_BARE_CONSTANTS),
            opset_import=self.proto.opset_import,
            functions=self.proto.functions,
        )
        graph = model.graph
        graph.name = old.name or "model"
        graph.node.extend(node.proto for node in nodes if isinstance(node, OnnxNode))
        graph.input.extend(map(described, inputs))
        # A runtime folds less of a weight that is also an input, so it stays one.
        graph.input.extend(declared[x] for x in sorted(optional_inputs(self.proto) & stored))
        graph.output.extend(map(described, outputs))
        graph.initializer.extend(x for x in old.initializer if x.name in stored)
        graph.initializer.extend(numpy_helper.from_array(frozen[x], x) for x in frozen if x in used)
        graph.sparse_initializer.extend(
            x for x in old.sparse_initializer if x.values.name in stored
        )
        return type(self)(model)

    def content(self, producer: str = "") -> bytes:
        named = onnx.ModelProto(producer_name=producer) if producer else onnx.ModelProto()
        return bytes(named.SerializeToString() + self.proto.SerializeToString())  # They merge.

    def save(self, path: Path) -> None:
        if sum(tensor.ByteSize() for tensor in self.proto.graph.initializer) < _LARGEST_INLINE:
            return super().save(path)
        copy = onnx.ModelProto()
        copy.CopyFrom(self.proto)
        return onnx.save(copy, path, save_as_external_data=True, location=f"{path.name}.data")
