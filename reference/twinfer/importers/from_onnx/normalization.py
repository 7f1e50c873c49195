"""Normalisation. Half-precision tensors go through it as float32, and are rounded once."""

import math
from collections.abc import Sequence

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.graph.types import DataLayout
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.elementwise import lp_norm, rounded_once
from twinfer.importers.recipes.linear import halves, reduce
from twinfer.importers.recipes.movement import flatten
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def batch_normalization(node: OnnxNode, x: Value, *statistics: Value) -> Value:
    if node.get("training_mode") or any(node.outputs[1:]):
        raise UnsupportedError("in training mode")
    dtype = np.result_type(*(operand.dtype for operand in (x, *statistics)))
    by_channel = x if node.get("spatial", 1) and x.rank > 1 else flatten(x, 1)
    vectors = (vector.reshape((vector.size,)).cast(dtype) for vector in statistics)
    y = by_channel.cast(dtype).apply(ops.BatchNorm(1, node.get("epsilon")), *vectors)
    return y.cast(x.dtype).reshape(x.shape)


def instance_normalization(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    y, _, _ = _standardized(node, x, range(2, x.rank))
    return _per_channel(y, scale, bias)


def group_normalization(node: OnnxNode, x: Value, scale: Value, bias: Value) -> Value:
    x.require_rank(2)
    groups = node.get("num_groups")
    require(groups > 0, f"there cannot be {groups} groups")
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, math.prod(x.shape[2:])))
    y, _, _ = _standardized(node, grouped, (2, 3))
    if node.opset < 21:
        return _per_channel(y, scale, bias).reshape(x.shape)
    return _per_channel(y.reshape(x.shape), scale, bias)


def layer_normalization(
    node: OnnxNode, x: Value, scale: Value, bias: Value | None = None
) -> list[Value]:
    y, mean, deviation = _standardized(node, x.widened(), _trailing_axes(node, x))
    y = y * scale.widened()
    if bias is not None:
        y = y + bias.widened()
    y = y.cast(x.dtype)
    if not any(node.outputs[1:]):
        return [y]
    return [y, mean.cast(np.float32), (1 / deviation).cast(np.float32)]


def rms_normalization(node: OnnxNode, x: Value, scale: Value) -> Value:
    wide = x.widened()
    y = wide / _root_mean_square(node, wide, _trailing_axes(node, x))
    dtype = np.promote_types(y.dtype, scale.dtype)
    return (y.cast(dtype) * scale.cast(dtype)).cast(scale.dtype)


def lp_normalization(node: OnnxNode, x: Value) -> Value:
    norm = lp_norm(x, node.get("p"), lambda y: reduce(y, [node.get("axis")], Reduction.SUM))
    return x / norm.map(Function.EQUAL, 0).where(norm.constant(math.inf), norm)


def lrn(node: OnnxNode, x: Value) -> Value:
    """Divides by a power of the mean square of nearby channels, which a pooling computes."""
    x.require_rank(2)
    size = node.get("size")
    window = ops.Window((size,), pads=(halves(size - 1),))
    squares = (x * x).transpose((0, *range(2, x.rank), 1))
    rows = squares.reshape((math.prod(squares.shape[:-1]), x.shape[1], 1))
    mean = rows.apply(ops.AveragePool(window, DataLayout.NHWC, window.pads)).reshape(squares.shape)
    mean = mean.transpose((0, x.rank - 1, *range(1, x.rank - 1)))
    base: Value = mean * node.get("alpha") + node.get("bias")
    beta: float = node.get("beta")
    return x / base.map(Function.POW, beta)


def _trailing_axes(node: OnnxNode, x: Value) -> range:
    return range(x.axis(node.get("axis")), x.rank)


def _root_mean_square(node: OnnxNode, x: Value, axes: Sequence[int]) -> Value:
    epsilon: float = node.get("epsilon")
    return (reduce(x * x, axes, Reduction.MEAN) + epsilon).map(Function.SQRT)


def _standardized(node: OnnxNode, x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """(x − mean) / deviation, the mean and the deviation."""
    mean = reduce(x, axes, Reduction.MEAN)
    centred = x - mean
    deviation = _root_mean_square(node, centred, axes)
    return centred / deviation, mean, deviation


def _per_channel(x: Value, scale: Value, bias: Value) -> Value:
    x.require_rank(2)
    shape = (x.shape[1], *(1,) * (x.rank - 2))
    return x * scale.reshape(shape) + bias.reshape(shape)


LOWERINGS: dict[str, Lowering] = {
    "BatchNormalization": batch_normalization,
    "GroupNormalization": rounded_once(group_normalization),
    "InstanceNormalization": rounded_once(instance_normalization),
    "LRN": rounded_once(lrn),
    "LayerNormalization": layer_normalization,
    "LpNormalization": rounded_once(lp_normalization),
    "RMSNormalization": rms_normalization,
}
