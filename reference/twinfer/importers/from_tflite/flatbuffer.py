"""The subgraphs of a TFLite file, as plain values with unique names."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from twinfer.errors import ArgumentError, GraphError, ModelError
from twinfer.graph.network import Signature
from twinfer.graph.ops.base import require
from twinfer.graph.types import DTYPE_NAMES, Array, Quantization, Shape, TensorType
from twinfer.importers.files import Fetch
from twinfer.importers.from_tflite.external import ExternalBuffer, external_buffers, external_id
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.sparsity import densified
from twinfer.importers.limits import Limits, admit_tensor, enforce
from twinfer.importers.shapes import DeclaredShape, Open

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()
}
_OMITTED = -1
_SCHEMA_VERSION = 3
_DEFAULT_SIGNATURE = "serving_default"
_BUILTIN_CODE_SLOT = 10
_ENTRY_BYTES = 64
"""About what a number of the file takes as a Python value."""


_Entry = TypeVar("_Entry")
_Place: TypeAlias = memoryview | ExternalBuffer


@dataclass(frozen=True)
class Tensor:
    type_name: str
    shape: DeclaredShape
    data: Array | None
    quantization: Quantization | None
    obstacle: str | None
    """What sort of tensor this is, if the graph cannot hold it."""


@dataclass(frozen=True)
class Subgraph:
    tensors: dict[str, Tensor]
    nodes: list[TfliteNode]
    inputs: list[str]
    outputs: list[str]
    signature: Signature = field(default_factory=Signature)


class TfliteFile:
    """Decodes a subgraph when it is first asked for."""

    def __init__(self, content: bytes, fetch: Fetch, limits: Limits) -> None:
        self._fetch, self._limits = fetch, limits
        self._subgraphs: dict[int, Subgraph] = {}
        self._bytes = 0
        with _inside_file():
            self._model = model = tflite.Model.GetRootAs(content)
            require(model.Version() == _SCHEMA_VERSION, f"its schema version is {model.Version()}")
            self._definitions = _signature_definitions(model)
            self._kinds = [
                _kind(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())
            ]
            self._buffers = [
                _buffer(model.Buffers(i), content) for i in range(model.BuffersLength())
            ]
            self._external = external_buffers(model)

    def main(self, signature: str | None) -> Subgraph:
        """The signature's subgraph, or the first of a file without any."""
        key = _chosen_key(list(self._definitions), signature)
        if key is None:
            return self.subgraph(0)
        with _inside_file():
            own = self._definitions[key]
            graph = self.subgraph(own.SubgraphIndex())
            names = list(graph.tensors)
            called = Signature(
                key,
                left_out=tuple(other for other in self._definitions if other != key),
                input_aliases=_aliases(own.Inputs, own.InputsLength(), names, graph.inputs),
                output_aliases=_aliases(own.Outputs, own.OutputsLength(), names, graph.outputs),
            )
        return replace(graph, signature=called)

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            with _inside_file():
                require(0 <= index < self._model.SubgraphsLength(), f"it has no subgraph {index}")
                self._subgraphs[index] = self._decoded(self._model.Subgraphs(index))
        return self._subgraphs[index]

    def _decoded(self, graph: Any) -> Subgraph:
        earlier = sum(len(each.nodes) for each in self._subgraphs.values())
        enforce(self._limits, "max_nodes", earlier + graph.OperatorsLength(), "the model")
        stored = [graph.Tensors(i) for i in range(graph.TensorsLength())]
        operators = [graph.Operators(i) for i in range(graph.OperatorsLength())]
        places = [self._place(tensor) for tensor in stored]
        self._admit(_ENTRY_BYTES * sum(x.InputsLength() + x.OutputsLength() for x in operators))
        given = list(map(self._admitted_name, stored, places))
        inputs, outputs = vector(graph.InputsAsNumpy), vector(graph.OutputsAsNumpy)
        names = _unique_names(given, inputs + outputs)
        tensors = {
            name: _tensor(name, tensor, _fetched(name, place, self._fetch))
            for name, tensor, place in zip(names, stored, places)
        }
        nodes = [_node(operator, self._kinds, names, tensors) for operator in operators]
        return Subgraph(tensors, nodes, [names[i] for i in inputs], [names[i] for i in outputs])

    def _place(self, tensor: Any) -> _Place:
        """Where its data lies. No other file is read yet."""
        if number := external_id(tensor):
            require(number in self._external, f"there is no external buffer {number}")
            return self._external[number]
        if tensor.Buffer():
            return _entry(self._buffers, tensor.Buffer(), "buffer")
        return memoryview(b"")

    def _admitted_name(self, tensor: Any, place: _Place) -> str:
        """Its name, as long as the tensors so far keep to the limits."""
        name, quantization = _text(tensor.Name()), tensor.Quantization()
        size = len(place) if isinstance(place, memoryview) else place.length
        rank = max(tensor.ShapeLength(), tensor.ShapeSignatureLength())
        enforce(self._limits, "max_rank", rank, f"tensor {name!r}")
        if tensor.Sparsity() is not None and _type_name(tensor) in DTYPE_NAMES:
            dense = TensorType(vector(tensor.ShapeAsNumpy), np.dtype(_type_name(tensor)))
            admit_tensor(self._limits, dense.shape, dense.dtype, f"tensor {name!r}")
            size = abs(dense.nbytes)
        entries = quantization.ScaleLength() + quantization.ZeroPointLength() if quantization else 0
        self._admit(len(name) + size + _ENTRY_BYTES * entries)
        return name

    def _admit(self, size: int) -> None:
        """Many tables may share one long vector, so a small file can decode to any size."""
        self._bytes += size
        enforce(self._limits, "max_total_bytes", self._bytes, "the model")


def external_locations(content: bytes) -> list[str]:
    """The files that the buffers of the model in `content` name."""
    with _inside_file():
        buffers = external_buffers(tflite.Model.GetRootAs(content))
    return [buffer.location for buffer in buffers.values()]


def vector(accessor: Callable[[], Array | int]) -> Shape:
    """A vector of numbers as a tuple. The generated accessors give 0 for one that is absent."""
    with _inside_file():
        stored = accessor()
    return () if isinstance(stored, int) else tuple(stored.tolist())


@contextmanager
def _inside_file() -> Iterator[None]:
    """Report a stray offset, at which the generated accessors fail in these ways."""
    try:
        yield
    except (struct.error, TypeError, ValueError) as error:
        raise GraphError(f"an offset or a length leaves the file ({error})") from None


def _entry(entries: Sequence[_Entry], index: int, what: str) -> _Entry:
    if not 0 <= index < len(entries):
        raise GraphError(f"there is no {what} {index}")
    return entries[index]


def _signature_definitions(model: Any) -> dict[str, Any]:
    definitions = map(model.SignatureDefs, range(model.SignatureDefsLength()))
    return {_text(definition.SignatureKey()): definition for definition in definitions}


def _chosen_key(keys: Sequence[str], wanted: str | None) -> str | None:
    """The signature that is `wanted`, or else TensorFlow's default one, or else the first."""
    if wanted is None:
        return _DEFAULT_SIGNATURE if _DEFAULT_SIGNATURE in keys else next(iter(keys), None)
    if wanted not in keys:
        known = ", ".join(map(repr, keys)) or "none"
        raise ArgumentError(f"the model has no signature {wanted!r}; it has {known}")
    return wanted


def _aliases(
    entry: Callable[[int], Any], count: int, names: Sequence[str], ends: Sequence[str]
) -> dict[str, str]:
    """A signature's names for `ends`, the inputs or the outputs. Their own names keep priority."""
    aliases, own = {}, set(ends)
    for pair in map(entry, range(count)):
        alias, tensor = _text(pair.Name()), _entry(names, pair.TensorIndex(), "tensor")
        if tensor in own and alias not in own:
            aliases[alias] = tensor
    return aliases


def _fetched(name: str, place: _Place, fetch: Fetch) -> memoryview:
    if isinstance(place, memoryview):
        return place
    try:
        return memoryview(fetch(place.location, place.offset, place.length))
    except ModelError as error:
        raise ModelError(f"the external data {place.location!r} of {name!r}: {error}") from None


def _node(
    operator: Any, kinds: Sequence[str], names: Sequence[str], tensors: dict[str, Tensor]
) -> TfliteNode:
    kind = _entry(kinds, operator.OpcodeIndex(), "operator code")
    operands = tuple(
        "" if i == _OMITTED else _entry(names, i, "tensor") for i in vector(operator.InputsAsNumpy)
    )
    results = tuple(_entry(names, i, "tensor") for i in vector(operator.OutputsAsNumpy))
    if (options := operator.BuiltinOptions()) is not None:
        options.Offset(0)  # Lowerings read the fields, but a stray table shows here.
    types = tuple(tensors[name].type_name for name in results)
    scales = tuple(tensors[name].quantization for name in results)
    custom = _bytes(operator.CustomOptionsAsNumpy())
    label = next(iter(results), kind)
    return TfliteNode(kind, label, operands, results, operator, custom, types, scales)


def _kind(code: Any) -> str:
    """The operator's name, from the larger of two fields. `BuiltinCode` may skip the newer."""
    newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags)
    number = max(newer, code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"custom operator {_text(code.CustomCode()):.200}"
    return str(tflite.BUILTIN_OPCODE2NAME.get(number, f"builtin operator {number}"))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _unique_names(given: Sequence[str], favoured: Shape) -> list[str]:
    """The names, with its index added to each empty or repeated one. `favoured` choose first."""
    owners: dict[str, int] = {}
    for index in (*favoured, *range(len(given))):
        owners.setdefault(_entry(given, index, "tensor"), index)
    names = []
    for index, name in enumerate(given):
        while not name or owners.setdefault(name, index) != index:
            name = f"{name or 'tensor'}@{index}"
        names.append(name)
    return names


def _buffer(buffer: Any, content: bytes) -> memoryview:
    """A buffer's bytes. A large model keeps them behind the flatbuffer, at an offset above 1."""
    if buffer.Offset() > 1:
        end = buffer.Offset() + buffer.Size()
        require(end <= len(content), f"a buffer ends at byte {end} of {len(content)}")
        return memoryview(content)[buffer.Offset() : end]
    return _bytes(buffer.DataAsNumpy())


def _bytes(stored: Any) -> memoryview:
    return memoryview(b"" if isinstance(stored, int) else stored)


def _type_name(tensor: Any) -> str:
    return str(_TYPE_NAMES.get(tensor.Type(), f"type {tensor.Type()}"))


def _tensor(name: str, tensor: Any, raw: memoryview) -> Tensor:
    type_name = _type_name(tensor)
    shape, signature = vector(tensor.ShapeAsNumpy), vector(tensor.ShapeSignatureAsNumpy)
    if len(signature) != len(shape):
        signature = shape
    dimensions = tuple(
        Open(default=extent if extent >= 0 else None) if min(extent, declared) < 0 else extent
        for extent, declared in zip(shape, signature)
    )
    if type_name == "int4" and raw and tensor.Sparsity() is None:
        type_name, raw = "int8", _unpacked(raw, math.prod(shape))
    obstacle = _obstacle(tensor, type_name)
    if obstacle:
        return Tensor(type_name, DeclaredShape(dimensions), None, None, obstacle)
    try:
        data = _data(raw, TensorType(shape, np.dtype(type_name)), tensor.Sparsity())
        quantization = _quantization(tensor, shape) if "int" in type_name else None
    except GraphError as error:
        raise GraphError(f"tensor {name!r}: {error}") from None
    return Tensor(type_name, DeclaredShape(dimensions), data, quantization, None)


def _unpacked(raw: memoryview, count: int) -> memoryview:
    """4-bit integers as bytes. A byte holds two, the first in its lower half."""
    pairs = np.frombuffer(raw, np.int8)
    require(len(pairs) == (count + 1) // 2, f"{len(pairs)} bytes do not hold {count} 4-bit weights")
    return memoryview(np.stack([(pairs << 4) >> 4, pairs >> 4], axis=1).tobytes()[:count])


def _data(raw: memoryview, declared: TensorType, sparsity: Any) -> Array | None:
    if sparsity is None and not raw and (declared.size or min(declared.shape) < 0):
        return None
    require(min(declared.shape, default=0) >= 0, "an extent is negative")
    if sparsity is None:
        return declared.read(raw)
    values = declared.with_shape((len(raw) // declared.dtype.itemsize,)).read(raw)
    return densified(values, declared.shape, sparsity)


def _quantization(tensor: Any, shape: Shape) -> Quantization | None:
    """The tensor's scales. A vector's run along it, though early converters named another axis."""
    stored = tensor.Quantization()
    if stored is None or not stored.ScaleLength():
        return None
    scales = tuple(stored.ScaleAsNumpy().tolist())
    zero_points = vector(stored.ZeroPointAsNumpy)
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = None
    if len(scales) > 1:
        axis = 0 if len(shape) == 1 else stored.QuantizedDimension()
    fits = axis is None or (axis >= 0 and shape[axis : axis + 1] == (len(scales),))
    require(fits and len(zero_points) == len(scales), "its scales and zero points do not fit it")
    return Quantization(scales, zero_points, axis)


def _obstacle(tensor: Any, type_name: str) -> str | None:
    quantization = tensor.Quantization()
    if quantization is not None and quantization.DetailsType():
        return "blockwise or custom quantised"
    if type_name not in DTYPE_NAMES:
        return type_name
    if quantization is not None and tensor.Sparsity() is not None and quantization.ScaleLength():
        return "sparse quantised"
    return "variable" if tensor.IsVariable() else None
