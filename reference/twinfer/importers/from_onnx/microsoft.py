"""The operators of ONNX Runtime's own domain that its quantiser writes.

Each is a standard operator between dequantised operands and a quantised result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import onnx

from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx import (
    elementwise,
    movement,
    pooling,
    quantization,
    reduction,
    schema,
    softmax,
)
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.translation import Lowering, as_list, with_omitted
from twinfer.importers.value import Value

DOMAIN = "com.microsoft"
_OPSET = 21
_OWN_ATTRIBUTES = ("channels_last", "opset")
_STANDARD = {
    **elementwise.LOWERINGS,
    **movement.LOWERINGS,
    **pooling.LOWERINGS,
    **quantization.LOWERINGS,
    **reduction.LOWERINGS,
    **softmax.LOWERINGS,
}


@dataclass(frozen=True)
class _Operator:
    standard: str
    """The operator whose attributes it has."""
    arity: int
    """That of the standard operator."""
    operands: str
    """A letter each: in capitals if it must be given. Those in brackets repeat."""
    lower: Callable[..., Value]


def require_valid(node: OnnxNode) -> None:
    operands, _, repeated = _OPERATORS[node.proto.op_type].operands.rstrip(")").partition("(")
    if repeated:
        operands += repeated * max((len(node.inputs) - len(operands)) // len(repeated), 1)
    require(len(node.inputs) <= len(operands), f"it cannot take {len(node.inputs)} operands")
    for at, (letter, name) in enumerate(zip_longest(operands, node.inputs)):
        require(name or letter.islower(), f"operand {at} is missing")
    require(len(node.outputs) == 1, "it has one result")
    for name in _OWN_ATTRIBUTES:
        require(isinstance(node.get(name, 0), int), f"{name} must be an integer")
    require(node.proto.op_type != "QLinearSoftmax" or node.get("opset"), "'opset' is missing")
    schema.require_valid(_standard_node(node))


def _standard_node(node: OnnxNode) -> OnnxNode:
    operator = _OPERATORS[node.proto.op_type]
    proto = onnx.helper.make_node(operator.standard, ["x"] * operator.arity, ["y"])
    proto.attribute.extend(a for a in node.proto.attribute if a.name not in _OWN_ATTRIBUTES)
    if operator.standard == "Softmax" and "axis" not in node.attributes:
        # The only default that is not the standard operator's, which was 1 before opset 13.
        proto.attribute.append(onnx.helper.make_attribute("axis", -1))
    return OnnxNode.of(proto, min(max(node.get("opset", _OPSET), 1), _OPSET))


def _as_standard(node: OnnxNode, *operands: Value | None) -> Value:
    standard = _standard_node(node)
    (y,) = as_list(_STANDARD[standard.kind](standard, *operands))
    return y


def _real(x: Value, scale: Value, zero: Value | None = None) -> Value:
    require(x.dtype.kind in "iu", f"it cannot take a {x.dtype} tensor")
    steps = x.cast(np.float32)
    return (steps - _one(zero).cast(np.float32) if zero else steps) * _one(scale)


def _encoded(y: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    return quantization.stored(y / _one(scale), zero and _one(zero), (zero or like).dtype)


def _one(parameter: Value) -> Value:
    require(parameter.size == 1, f"a scale or zero point cannot be {parameter.size} numbers")
    return parameter.reshape(())


def _unary(node: OnnxNode, *operands: Value) -> Value:
    return _encoded(_as_standard(node, _real(*operands[:3])), operands[0], *operands[3:])


def _average(node: OnnxNode, *operands: Value) -> Value:
    """An average pool. Unlike in AveragePool, `count_include_pad` counts what ceil mode adds."""
    standard, x = _standard_node(node), _real(*operands[:3])
    if node.get("channels_last"):
        x = x.transpose((0, x.rank - 1, *range(1, x.rank - 1)))
    if standard.kind == "AveragePool":
        y = pooling.average_pool(standard, x, counts_overhang=True)
    else:
        y = _as_standard(node, x)
    if node.get("channels_last"):
        y = y.transpose((0, *range(2, y.rank), 1))
    return _encoded(y, operands[0], *operands[3:])


def _binary(node: OnnxNode, *operands: Value) -> Value:
    y = _as_standard(node, _real(*operands[:3]), _real(*operands[3:6]))
    return _encoded(y, operands[0], *operands[6:])


def _concat(node: OnnxNode, scale: Value, zero: Value, *parts: Value) -> Value:
    reals = map(_real, parts[::3], parts[1::3], parts[2::3])
    return _as_standard(node, *(_encoded(x, zero, scale, zero) for x in reals))


def _where(node: OnnxNode, condition: Value, *operands: Value) -> Value:
    y = condition.where(_real(*operands[:3]), _real(*operands[3:6]))
    return _encoded(y, operands[0], *operands[6:])


def _gemm(node: OnnxNode, *operands: Value) -> Value:
    """Gemm with the bias added to the integer sums. Without a scale, the result is a float."""
    a, a_scale, a_zero, b, b_scale, b_zero = operands[:6]
    bias, scale, zero = with_omitted(operands[6:], 3)
    require(a.rank == b.rank == 2, f"{list(a.shape)} and {list(b.shape)} must be matrices")
    a = a.swap_axes(0, 1) if node.get("transA") else a
    b = b.swap_axes(0, 1) if node.get("transB") else b
    sums = (quantization.matmul_integer(node, a, b, a_zero, b_zero) + (bias or 0)).cast(np.float32)
    alpha: float = node.get("alpha", 1)
    gain = _one(a_scale) * alpha * b_scale.reshape((b_scale.size,))
    if scale is None:
        return sums * gain
    return quantization.stored(sums * (gain / _one(scale)), zero and _one(zero), (zero or a).dtype)


_OPERATORS = {
    "DequantizeLinear": _Operator("DequantizeLinear", 2, "XSz", _as_standard),
    "QGemm": _Operator("Gemm", 2, "XSZXSZbsz", _gemm),
    "QLinearAdd": _Operator("Add", 2, "XSzXSzSz", _binary),
    "QLinearAveragePool": _Operator("AveragePool", 1, "XSzSz", _average),
    "QLinearConcat": _Operator("Concat", 1, "SZ(XSZ)", _concat),
    "QLinearGlobalAveragePool": _Operator("GlobalAveragePool", 1, "XSZSZ", _average),
    "QLinearLeakyRelu": _Operator("LeakyRelu", 1, "XSzSz", _unary),
    "QLinearMul": _Operator("Mul", 2, "XSzXSzSz", _binary),
    "QLinearSigmoid": _Operator("Sigmoid", 1, "XSzSz", _unary),
    "QLinearSoftmax": _Operator("Softmax", 1, "XSzSZ", _unary),
    "QLinearWhere": _Operator("Where", 3, "CXSZXSZSZ", _where),
    "QuantizeLinear": _Operator("QuantizeLinear", 2, "XSz", _as_standard),
}
LOWERINGS: dict[str, Lowering] = {f"{DOMAIN}.{kind}": op.lower for kind, op in _OPERATORS.items()}
