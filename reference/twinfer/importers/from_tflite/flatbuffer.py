"""The main subgraph of a TFLite file, as plain values with unique names."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from twinfer.errors import GraphError
from twinfer.graph.ops.base import require
from twinfer.graph.types import Array, Quantization, Shape, TensorType
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.sparsity import densified
from twinfer.importers.limits import Limits, admit_tensor, enforce
from twinfer.importers.shapes import DeclaredShape, Open

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()
}
_SUPPORTED_TYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_OMITTED = -1
_SCHEMA_VERSION = 3
_BUILTIN_CODE_SLOT = 10
_ENTRY_BYTES = 64
"""About what a number of the file takes as a Python value."""

_Entry = TypeVar("_Entry")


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


def parse(content: bytes, limits: Limits) -> Subgraph:
    with _inside_file():
        model = tflite.Model.GetRootAs(content)
        require(model.Version() == _SCHEMA_VERSION, f"its schema version is {model.Version()}")
        require(model.SubgraphsLength(), "it has no subgraph")
        graph = model.Subgraphs(0)
        enforce(limits, "max_nodes", graph.OperatorsLength(), "the model")
        buffers = [_buffer(model.Buffers(i), content) for i in range(model.BuffersLength())]
        kinds = [_kind(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
        stored = [graph.Tensors(i) for i in range(graph.TensorsLength())]
        operators = [graph.Operators(i) for i in range(graph.OperatorsLength())]
        given = [*_admitted_names(stored, operators, buffers, limits)]
        inputs, outputs = vector(graph.InputsAsNumpy), vector(graph.OutputsAsNumpy)
        names = _unique_names(given, inputs + outputs)
        tensors = {name: _tensor(name, tensor, buffers) for name, tensor in zip(names, stored)}
        nodes = [_node(operator, kinds, names, tensors) for operator in operators]
    return Subgraph(tensors, nodes, [names[i] for i in inputs], [names[i] for i in outputs])


def vector(accessor: Callable[[], Array | int]) -> Shape:
    """The generated accessors give 0 for a vector that is absent."""
    with _inside_file():
        stored = accessor()
    return () if isinstance(stored, int) else tuple(stored.tolist())


@contextmanager
def _inside_file() -> Iterator[None]:
    """The generated accessors verify nothing, and fail in these ways at a stray offset."""
    try:
        yield
    except (struct.error, TypeError, ValueError) as error:
        raise GraphError(f"an offset or a length leaves the file ({error})") from None


def _entry(entries: Sequence[_Entry], index: int, what: str) -> _Entry:
    if not 0 <= index < len(entries):
        raise GraphError(f"there is no {what} {index}")
    return entries[index]


def _admitted_names(
    tensors: Sequence[Any], operators: Sequence[Any], buffers: Sequence[memoryview], limits: Limits
) -> Iterator[str]:
    """Each tensor's name, as long as the tensors so far keep to the limits.

    Many tables may share one long vector, so a small file can decode to any size.
    """
    total = _ENTRY_BYTES * sum(each.InputsLength() + each.OutputsLength() for each in operators)
    for tensor in tensors:
        name, quantization = _text(tensor.Name()), tensor.Quantization()
        size = len(_entry(buffers, tensor.Buffer(), "buffer")) if tensor.Buffer() else 0
        rank = max(tensor.ShapeLength(), tensor.ShapeSignatureLength())
        enforce(limits, "max_rank", rank, f"tensor {name!r}")
        if tensor.Sparsity() is not None and _type_name(tensor) in _SUPPORTED_TYPES:
            dense = TensorType(vector(tensor.ShapeAsNumpy), np.dtype(_type_name(tensor)))
            admit_tensor(limits, dense.shape, dense.dtype, f"tensor {name!r}")
            size = abs(dense.nbytes)
        entries = quantization.ScaleLength() + quantization.ZeroPointLength() if quantization else 0
        total += len(name) + size + _ENTRY_BYTES * entries
        enforce(limits, "max_total_bytes", total, "the model")
        yield name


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
    """The larger of two fields counts, but `BuiltinCode` skips the newer if that is small."""
    newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags)
    number = max(newer, code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"custom operator {_text(code.CustomCode()):.200}"
    return str(tflite.BUILTIN_OPCODE2NAME.get(number, f"builtin operator {number}"))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _unique_names(given: Sequence[str], favoured: Shape) -> list[str]:
    """An empty or repeated name gains the tensor's index. Inputs and outputs choose first."""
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
    """A large model keeps its weights behind the flatbuffer, at an offset above 1."""
    if buffer.Offset() > 1:
        end = buffer.Offset() + buffer.Size()
        require(end <= len(content), f"a buffer ends at byte {end} of {len(content)}")
        return memoryview(content)[buffer.Offset() : end]
    return _bytes(buffer.DataAsNumpy())


def _bytes(stored: Any) -> memoryview:
    return memoryview(b"" if isinstance(stored, int) else stored)


def _type_name(tensor: Any) -> str:
    return str(_TYPE_NAMES.get(tensor.Type(), f"type {tensor.Type()}"))


def _tensor(name: str, tensor: Any, buffers: Sequence[memoryview]) -> Tensor:
    type_name = _type_name(tensor)
    shape, signature = vector(tensor.ShapeAsNumpy), vector(tensor.ShapeSignatureAsNumpy)
    if len(signature) != len(shape):
        signature = shape
    dimensions = tuple(
        Open(default=extent if extent >= 0 else None) if min(extent, declared) < 0 else extent
        for extent, declared in zip(shape, signature)
    )
    obstacle = _obstacle(tensor, type_name)
    if obstacle:
        return Tensor(type_name, DeclaredShape(dimensions), None, None, obstacle)
    raw = buffers[tensor.Buffer()] if tensor.Buffer() else memoryview(b"")
    try:
        data = _data(raw, TensorType(shape, np.dtype(type_name)), tensor.Sparsity())
        quantization = _quantization(tensor, shape) if "int" in type_name else None
    except GraphError as error:
        raise GraphError(f"tensor {name!r}: {error}") from None
    return Tensor(type_name, DeclaredShape(dimensions), data, quantization, None)


def _data(raw: memoryview, declared: TensorType, sparsity: Any) -> Array | None:
    if sparsity is None and not raw and (declared.size or min(declared.shape) < 0):
        return None
    require(min(declared.shape, default=0) >= 0, "an extent is negative")
    if sparsity is None:
        return declared.read(raw)
    values = declared.with_shape((len(raw) // declared.dtype.itemsize,)).read(raw)
    return densified(values, declared.shape, sparsity)


def _quantization(tensor: Any, shape: Shape) -> Quantization | None:
    """Early converters gave a bias the quantised axis of its weights."""
    stored = tensor.Quantization()
    if stored is None or not stored.ScaleLength():
        return None
    scales = tuple(stored.ScaleAsNumpy().tolist())
    zero_points = vector(stored.ZeroPointAsNumpy)
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = None if len(scales) == 1 else 0 if len(shape) == 1 else stored.QuantizedDimension()
    fits = axis is None or (axis >= 0 and shape[axis : axis + 1] == (len(scales),))
    require(fits and len(zero_points) == len(scales), "its scales and zero points do not fit it")
    return Quantization(scales, zero_points, axis)


def _obstacle(tensor: Any, type_name: str) -> str | None:
    quantization = tensor.Quantization()
    if quantization is not None and quantization.DetailsType():
        return "blockwise or custom quantised"
    if type_name not in _SUPPORTED_TYPES:
        return type_name
    if quantization is not None and tensor.Sparsity() is not None and quantization.ScaleLength():
        return "sparse quantised"
    return "variable" if tensor.IsVariable() else None
