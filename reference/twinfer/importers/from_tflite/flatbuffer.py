"""The main subgraph of a TFLite file, as plain values with unique names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tflite

from twinfer.errors import GraphError
from twinfer.graph.types import Array, Quantization, Shape
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.sparsity import densified
from twinfer.importers.shapes import DeclaredShape, Open

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()
}
_SUPPORTED_TYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_OMITTED = -1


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


def parse(content: bytes) -> Subgraph:
    """Damage shows as whichever error the generated accessors run into."""
    model = tflite.Model.GetRootAs(content)
    if not model.SubgraphsLength():
        raise GraphError("it has no subgraph")
    graph = model.Subgraphs(0)
    buffers = [_buffer(model.Buffers(i), content) for i in range(model.BuffersLength())]
    kinds = [_kind(model.OperatorCodes(i)) for i in range(model.OperatorCodesLength())]
    stored = [graph.Tensors(i) for i in range(graph.TensorsLength())]
    inputs, outputs = vector(graph.InputsAsNumpy()), vector(graph.OutputsAsNumpy())
    names = _unique_names(stored, inputs + outputs)
    tensors = {names[i]: _tensor(tensor, buffers) for i, tensor in enumerate(stored)}
    nodes = []
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        kind = kinds[operator.OpcodeIndex()]
        operands = tuple(
            "" if i == _OMITTED else names[i] for i in vector(operator.InputsAsNumpy())
        )
        results = tuple(names[i] for i in vector(operator.OutputsAsNumpy()))
        types = tuple(tensors[name].type_name for name in results)
        scales = tuple(tensors[name].quantization for name in results)
        label = next(iter(results), kind)
        nodes.append(TfliteNode(kind, label, operands, results, operator, types, scales))
    return Subgraph(tensors, nodes, [names[i] for i in inputs], [names[i] for i in outputs])


def vector(stored: Array | int) -> Shape:
    """The generated accessors give 0 for a vector that is absent."""
    return () if isinstance(stored, int) else tuple(stored.tolist())


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"custom operator {_text(code.CustomCode())}"
    return str(tflite.BUILTIN_OPCODE2NAME.get(number, f"builtin operator {number}"))


def _text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _unique_names(tensors: Sequence[Any], favoured: Shape) -> dict[int, str]:
    """An empty or repeated name gains the tensor's index. Inputs and outputs choose first."""
    given = {index: _text(tensor.Name()) for index, tensor in enumerate(tensors)}
    owners: dict[str, int] = {}
    for index in (*favoured, *given):
        owners.setdefault(given[index], index)
    names = {}
    for index, name in given.items():
        while not name or owners.setdefault(name, index) != index:
            name = f"{name or 'tensor'}@{index}"
        names[index] = name
    return names


def _buffer(buffer: Any, content: bytes) -> Array:
    """A large model keeps its weights behind the flatbuffer, at an offset above 1."""
    if buffer.Offset() > 1:
        return np.frombuffer(content, np.uint8, buffer.Size(), buffer.Offset())
    return np.asarray(buffer.DataAsNumpy()) if buffer.DataLength() else np.empty(0, np.uint8)


def _tensor(tensor: Any, buffers: Sequence[Array]) -> Tensor:
    type_name = _TYPE_NAMES.get(tensor.Type(), f"type {tensor.Type()}")
    shape = vector(tensor.ShapeAsNumpy())
    signature = vector(tensor.ShapeSignatureAsNumpy())
    if len(signature) != len(shape):
        signature = shape
    dimensions = tuple(
        Open(default=extent if extent >= 0 else None) if min(extent, declared) < 0 else extent
        for extent, declared in zip(shape, signature)
    )
    obstacle = _obstacle(tensor, type_name)
    raw = buffers[tensor.Buffer()] if tensor.Buffer() else np.empty(0, np.uint8)
    data = None
    if obstacle is None and tensor.Sparsity() is not None:
        data = densified(raw.view(type_name), shape, tensor.Sparsity())
    elif obstacle is None and (raw.size or 0 in shape):
        data = np.require(raw.view(type_name).reshape(shape), requirements="A")
    quantization = _quantization(tensor, shape) if "int" in type_name and not obstacle else None
    return Tensor(type_name, DeclaredShape(dimensions), data, quantization, obstacle)


def _quantization(tensor: Any, shape: Shape) -> Quantization | None:
    """Early converters gave a bias the quantised axis of its weights."""
    stored = tensor.Quantization()
    if stored is None or not stored.ScaleLength():
        return None
    scales = tuple(stored.ScaleAsNumpy().tolist())
    zero_points = vector(stored.ZeroPointAsNumpy())
    if len(zero_points) == 1:
        zero_points *= len(scales)
    axis = None if len(scales) == 1 else 0 if len(shape) == 1 else stored.QuantizedDimension()
    fits = axis is None or (axis >= 0 and shape[axis : axis + 1] == (len(scales),))
    if not fits or len(zero_points) != len(scales):
        raise GraphError(f"the scales and zero points of {_text(tensor.Name())!r} do not fit it")
    return Quantization(scales, zero_points, axis)


def _obstacle(tensor: Any, type_name: str) -> str | None:
    quantization = tensor.Quantization()
    if quantization is not None and quantization.DetailsType():
        return "blockwise or custom quantised"
    if type_name not in _SUPPORTED_TYPES:
        return type_name
    if tensor.Sparsity() is not None and quantization is not None and quantization.ScaleLength():
        return "sparse quantised"
    return "variable" if tensor.IsVariable() else None
