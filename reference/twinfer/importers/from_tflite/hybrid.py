"""Float activations with int8 weights. Each row or image is quantised by its own range."""

from typing import Any

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite import linear
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.from_tflite.quantized.encoding import along_axis, encoding_of
from twinfer.importers.recipes.indexing import gather
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_LOWEST, _HIGHEST = -128, 127


def fully_connected(node: TfliteNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    options = node.options(tflite.FullyConnectedOptions)
    rows, columns = linear.dense_rows(options, x, weights), weights.transpose((1, 0))
    y = product(rows, columns, scales_of(weights, 0), options.AsymmetricQuantizeInputs())
    return activated(y if bias is None else y + bias.reshape(weights.shape[:1]), options)


def batch_matmul(node: TfliteNode, a: Value, b: Value) -> Value:
    is_asymmetric = node.options(tflite.BatchMatMulOptions).AsymmetricQuantizeInputs()
    return product(*linear.matrices(node, a, b), scales_of(b, None), is_asymmetric)


def embedding_lookup(node: TfliteNode, indices: Value, table: Value) -> Value:
    scales = scales_of(table, 0)
    if scales.rank:
        scales = gather(scales.reshape((scales.size, *(1,) * (table.rank - 1))), indices, 0)
    return gather(table, indices, 0).cast(np.float32) * scales


def product(x: Value, columns: Value, scales: Value, is_asymmetric: bool) -> Value:
    """The rows of `x` times int8 `columns`, which have these `scales`."""
    steps, scale = _quantized(x, range(x.rank - 1, x.rank), is_asymmetric)
    return matmul(steps, columns).cast(np.float32) * (scale * scales)


def scales_of(weights: Value, axis: int | None) -> Value:
    """One scale, or a vector of them if they run along `axis`."""
    if weights.dtype != np.int8:
        raise UnsupportedError(f"on float activations with {weights.dtype} weights")
    quantization = encoding_of(weights).quantization
    if quantization.axis not in (None, axis):
        raise UnsupportedError("with scales along another axis than the output channels")
    if any(quantization.zero_points):
        raise UnsupportedError("on float activations with a zero point in the weights")
    return weights.constant(along_axis(quantization, (axis or 0) + 1)[0], np.float32)


def _filter(
    node: TfliteNode, options: Any, op: ops.Filter, x: Value, weights: Value, bias: Value | None
) -> Value:
    """Only a plain convolution whose scales are all equal has symmetric activations."""
    scales = scales_of(weights, 0)
    is_symmetric = node.kind == "CONV_2D" and op.groups == 1 and not np.ptp(scales.array("scales"))
    steps, scale = _quantized(x, range(1, x.rank), not is_symmetric)
    y = steps.apply(op, weights).cast(np.float32) * (scale * scales)
    return activated(y if bias is None else y + bias, options)


def _quantized(x: Value, axes: range, is_asymmetric: bool) -> tuple[Value, Value]:
    """`x` in steps from its zero point, and the size of a step. Both are shared along `axes`."""
    require(x.dtype == np.float32, f"it cannot give floats from {x.dtype} activations")
    if not is_asymmetric:
        reach = _or_one(reduce(abs(x), axes, Reduction.MAX))
        return _nearest(x * (_HIGHEST / reach)).cast(np.int8), reach / _HIGHEST
    low = reduce(x, axes, Reduction.MIN).clamp(high=0.0)
    scale = _or_one(reduce(x, axes, Reduction.MAX).clamp(0.0) - low) / (_HIGHEST - _LOWEST)
    zero = _nearest(-low / scale + _LOWEST).clamp(_LOWEST, _HIGHEST)
    stored = _nearest(x * (1 / scale) + zero).clamp(_LOWEST, _HIGHEST)
    return stored.cast(np.int16) - zero.cast(np.int16), scale


def _or_one(span: Value) -> Value:
    """Any scale serves for zeros."""
    return span.map(Function.EQUAL, 0).where(span.constant(1), span)


def _nearest(x: Value) -> Value:
    """Halves round away from zero."""
    size = (abs(x) + 0.5).map(Function.FLOOR)
    return (x < 0).where(-size, size)


LOWERINGS: dict[str, Lowering] = {
    **linear.filter_lowerings(_filter),
    "BATCH_MATMUL": batch_matmul,
    "EMBEDDING_LOOKUP": embedding_lookup,
    "FULLY_CONNECTED": fully_connected,
}
