"""Quantisation. Sums are exact integers; scaling is float arithmetic, rounded half to even."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.graph.small_types import holder, is_small
from twinfer.graph.types import DType
from twinfer.importers.from_onnx.linear import conv
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_dtype
from twinfer.importers.recipes.indexing import gather
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.recipes.packing import packed_weights
from twinfer.importers.recipes.small_types import convert, limits
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_UINT8_STEPS = 255


def quantize_linear(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = _chosen_dtype(node, "output_dtype", np.uint8 if zero is None else zero.element_type)
    precision = _chosen_dtype(node, "precision", scale.element_type)
    if holder(precision).kind != "f":
        precision = np.dtype(np.float64)
    elif precision.itemsize == 1:
        precision = np.dtype(np.float32)
    steps = convert(convert(x, precision) / _spread(node, convert(scale, precision), x), precision)
    zero = zero and _spread(node, zero, x)
    if not is_small(dtype):
        return stored(steps, zero, dtype)
    if holder(dtype).kind != "f":
        return replace(stored(steps, zero, holder(dtype)).clamp(*limits(dtype)), small_type=dtype)
    steps = steps.widened()
    if zero is not None and not _is_zero(zero):
        steps = steps + zero.cast(steps.dtype)
    return convert(steps, dtype, saturate=node.get("saturate", 1))


def dequantize_linear(node: OnnxNode, x: Value, scale: Value, zero: Value | None = None) -> Value:
    if _is_blocked_matrix(node, x, scale, zero):
        return packed_weights(x, scale, zero, node.get("block_size"))
    steps = x.cast(np.float32)
    if zero is not None and not _is_zero(zero):
        steps = steps - _spread(node, zero.cast(np.float32), x)
    y = steps * _spread(node, scale.cast(np.float32), x)
    # A scale that is a power of two in 8 bits gives no type to the result.
    usual = scale.element_type if scale.element_type.itemsize > 1 else np.float32
    return convert(y, _chosen_dtype(node, "output_dtype", usual))


def dynamic_quantize_linear(node: OnnxNode, x: Value) -> list[Value]:
    """`x` as uint8, its scale and its zero point. Zeros get the scale 1, as in ONNX Runtime."""
    low = reduce(x, range(x.rank), Reduction.MIN).reshape(()).clamp(high=0.0)
    high = reduce(x, range(x.rank), Reduction.MAX).reshape(()).clamp(0.0)
    scale = (low < high).where((high - low) / _UINT8_STEPS, 1)
    zero = stored(-low / scale, None, np.uint8)
    return [stored(x / scale, zero, np.uint8), scale, zero]


def conv_integer(
    node: OnnxNode,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    x, zero_point = _with_zero_point(x, x_zero and x_zero.reshape(()))
    weights = _centred(weights, weight_zero and _along(weight_zero, weights, 0))
    return conv(node, x, weights, bias, zero_point=zero_point)


def matmul_integer(
    node: OnnxNode, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    b = _centred(b, b_zero and _along(b_zero, b, -1))
    if a_zero and not a_zero.is_constant and a_zero.size == 1 and b.is_constant and b.rank == 2:
        # With the zero point's share taken from the sums, `a` stays 8 bits wide.
        totals = b.constant(b.array("weights").sum(0, np.int32), np.int32)
        return matmul(a, b) - a_zero.reshape(()).cast(np.int32) * totals
    a, zero_point = _with_zero_point(a, a_zero and _along(a_zero, a, -2))
    return matmul(a, b, zero_point)


def qlinear_conv(node: OnnxNode, *operands: Value) -> Value:
    x, x_scale, x_zero, weights, weight_scale, weight_zero, scale, zero, *bias = operands
    sums = conv_integer(node, x, weights, x_zero, weight_zero, *bias)
    gain = x_scale.reshape(()) * _along(weight_scale, sums, 1) / scale.reshape(())
    return stored(sums.cast(np.float32) * gain, zero.reshape(()), zero.dtype)


def qlinear_matmul(node: OnnxNode, *operands: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    sums = matmul_integer(node, a, b, a_zero, b_zero)
    by_row, by_column = _along(a_scale, sums, -2 if b.rank > 1 else -1), _along(b_scale, sums, -1)
    gain = by_row.widened() * by_column.widened() / _along(scale, sums, -2).widened()
    return stored(sums.cast(np.float32) * gain, _along(zero, sums, -2), zero.dtype)


def _is_blocked_matrix(node: OnnxNode, x: Value, scale: Value, zero: Value | None) -> bool:
    """Whether `x` is the weights of a product, in blocks along its depth."""
    return (
        node.get("block_size", 0) > 0
        and all(operand.is_constant for operand in (x, scale, zero or x))
        and x.rank == scale.rank == 2
        and x.size > 0
        and scale.size > 1
        and x.axis(node.get("axis")) == 0
        and x.dtype.itemsize == 1
        and "int" in x.dtype.name
        and (zero is None or zero.dtype == x.dtype)
        and scale.dtype == _chosen_dtype(node, "output_dtype", scale.dtype) == np.float32
    )


def _chosen_dtype(node: OnnxNode, attribute: str, default: DTypeLike) -> DType:
    return to_dtype(node.get(attribute)) if node.get(attribute) else np.dtype(default)


def stored(steps: Value, zero: Value | None, dtype: DTypeLike) -> Value:
    """`steps` rounded and moved by the zero point. The cast saturates."""
    whole = steps.widened().map(Function.ROUND)
    if zero is not None and not _is_zero(zero):
        whole = whole + zero.cast(whole.dtype)
    return whole.cast(dtype)


def _is_zero(zero: Value) -> bool:
    return zero.is_constant and not zero.array("a zero point").any()


def _along(parameter: Value, x: Value, axis: int) -> Value:
    """A scale or zero point, ready to broadcast to `x`. A vector runs along `axis`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.rank > 1:
        return parameter
    axis = x.axis(axis)
    require(parameter.size == x.shape[axis], f"axis {axis} needs {x.shape[axis]} parameters")
    return parameter.reshape((parameter.size, *(1,) * (x.rank - axis - 1)))


def _spread(node: OnnxNode, parameter: Value, x: Value) -> Value:
    """A parameter for the whole tensor, for each index on an axis, or for each block on it."""
    block = node.get("block_size", 0)
    if not block or parameter.size == 1:
        require(parameter.rank <= 1 or parameter.size == 1, "the scale needs a block_size")
        return _along(parameter, x, node.get("axis", 1))
    require(block > 0, f"block_size is {block}")
    axis = x.axis(node.get("axis", 1))
    blocks = [*x.shape[:axis], math.ceil(x.shape[axis] / block), *x.shape[axis + 1 :]]
    require(list(parameter.shape) == blocks, f"blocks of {block} need {blocks} parameters")
    return gather(parameter, x.constant(np.arange(x.shape[axis]) // block, np.int32), axis)


def _with_zero_point(x: Value, zero: Value | None) -> tuple[Value, int]:
    """The left factor of a sum of products, and what the sum itself must still take from it."""
    if zero is not None and zero.is_constant and zero.size == 1:
        return x, zero.integer("a zero point")
    return _centred(x, zero), 0


def _centred(x: Value, zero: Value | None) -> Value:
    """`x` less its zero point: as int16, or as int8 for a constant that fits."""
    if zero is not None and not _is_zero(zero):
        x = x.cast(np.int16) - zero.cast(np.int16)
    if x.is_constant and np.array_equal(x.array("weights").astype(np.int8), x.array("weights")):
        return x.cast(np.int8)
    return x


LOWERINGS: dict[str, Lowering] = {
    "ConvInteger": conv_integer,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "MatMulInteger": matmul_integer,
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": qlinear_matmul,
    "QuantizeLinear": quantize_linear,
}
