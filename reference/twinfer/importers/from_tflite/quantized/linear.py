"""Quantised convolution, pooling and matrix products."""

from dataclasses import replace
from typing import Any

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Reduction, Rounding
from twinfer.graph.types import Array, DataLayout
from twinfer.importers.from_tflite import linear
from twinfer.importers.from_tflite.node import TfliteNode, activation_range
from twinfer.importers.from_tflite.quantized.encoding import (
    Encoding,
    along_axis,
    encoding_of,
    result_encoding,
    round_away,
    settled,
)
from twinfer.importers.from_tflite.quantized.fixed_point import (
    LARGEST,
    rescale,
    scaled,
    split_ratio,
)
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def fully_connected(node: TfliteNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    options, source = node.options(tflite.FullyConnectedOptions), encoding_of(x)
    target, rows = result_encoding(node), linear.dense_rows(options, x, weights)
    sums = matmul(rows, _centred_weights(weights).transpose((1, 0)), source.zero_point)
    ratios = ratios_of(source, weights, target)
    y = _scaled_in_float64(sums if bias is None else sums + bias, ratios, target)
    return target.store(y, *activation_range(options))


def batch_matmul(node: TfliteNode, a: Value, b: Value) -> Value:
    source, target = encoding_of(a), result_encoding(node)
    sums = matmul(*linear.matrices(node, a, _centred_weights(b)), source.zero_point)
    ratio = float(source.scale * encoding_of(b).scale) / float(target.scale)
    return target.store(scaled(sums, ratio))


def average_pool_2d(node: TfliteNode, x: Value) -> Value:
    """The stored values are averaged as they are, with halves rounded away from zero."""
    options, target = node.options(tflite.Pool2DOptions), result_encoding(node)
    window = linear.pool_window(options, x)
    sums = _window_sums(x, window)
    counts = _window_sums(x.constant(np.ones((1, *x.shape[1:3], 1))), window)
    means = (sums + sums.clamp(-1, 1) * (counts / 2)) / counts
    return means.clamp(*target.range_of(*activation_range(options))).cast(x.dtype)


def max_pool_2d(node: TfliteNode, x: Value) -> Value:
    options, target = node.options(tflite.Pool2DOptions), result_encoding(node)
    y = x.apply(ops.MaxPool(linear.pool_window(options, x), DataLayout.NHWC))
    ends = target.range_of(*activation_range(options))
    return y if ends == target.limits else y.clamp(*ends)


def _filter(
    node: TfliteNode, options: Any, op: ops.Filter, x: Value, weights: Value, bias: Value | None
) -> Value:
    source, target = encoding_of(x), result_encoding(node)
    if x.dtype == np.int8 and any(encoding_of(weights).quantization.zero_points):
        raise UnsupportedError("on int8 tensors with a zero point in the weights")
    op = replace(op, zero_point=source.zero_point)
    sums = x.apply(op, _centred_weights(weights), bias)
    return target.store(
        scaled(sums, ratios_of(source, weights, target)), *activation_range(options)
    )


def ratios_of(source: Encoding, weights: Value, target: Encoding) -> Array:
    """From a sum to the result: one ratio, or one for each output channel, the first axis."""
    quantization = encoding_of(weights).quantization
    if quantization.axis:
        raise UnsupportedError("with scales along another axis than the output channels")
    scales = along_axis(quantization, 1)[0].astype(np.float64)
    return np.asarray(float(source.scale) * scales / float(target.scale))


def _centred_weights(weights: Value) -> Value:
    """The weights less their zero point: int8 if they are known to fit, else int16."""
    _, zero_points = along_axis(encoding_of(weights).quantization, weights.rank)
    if not weights.is_constant:
        if not zero_points.any():
            return weights
        return weights.cast(np.int16) - weights.constant(zero_points, np.int16)
    steps = weights.array("weights").astype(np.int16) - zero_points.astype(np.int16)
    narrow = steps.astype(np.int8)
    return weights.constant(steps, np.int8 if np.array_equal(narrow, steps) else np.int16)


def _scaled_in_float64(sums: Value, ratios: Array, target: Encoding) -> Value:
    """The float64 product, rounded half away from zero, wherever `target` does not saturate.

    A single rounding in fixed point gives the same unless a product is very near a tie. That is
    checked at each step of the result; if it fails, the sums are compared with those steps.
    """
    low, high = (end - target.zero_point for end in target.limits)
    steps, columns = np.arange(low + 1, high + 1), ratios[..., None]
    with np.errstate(divide="ignore"):
        thresholds = np.floor((steps - 0.5) / columns).clip(-LARGEST, LARGEST - 2) - 1
    for _ in range(3):
        thresholds += round_away(thresholds * columns) < steps
    multipliers, shifts = split_ratio(ratios)
    edges = np.stack([thresholds - 1, thresholds])
    ours = rescale(sums.constant(edges), multipliers[..., None], shifts[..., None], Rounding.SINGLE)
    if np.array_equal(ours.array("sums") < steps, round_away(edges * columns) < steps):
        return rescale(sums, multipliers, shifts, Rounding.SINGLE)
    halves = rescale(sums, multipliers, shifts + 1, Rounding.SINGLE).clamp(2 * low, 2 * high)
    return settled(sums, (halves - 2 * low) / 2, thresholds) + low


def _window_sums(x: Value, window: ops.Window) -> Value:
    if window.kernel == x.shape[1:3] and not any(map(any, window.pads)):
        return reduce(x.cast(np.int32), (1, 2), Reduction.SUM)
    channels = x.shape[-1]
    ones = x.constant(np.ones((channels, 1, *window.kernel)), np.int8)
    return x.apply(ops.Conv(window, channels, DataLayout.NHWC), ones)


LOWERINGS: dict[str, Lowering] = {
    **linear.filter_lowerings(_filter),
    "AVERAGE_POOL_2D": average_pool_2d,
    "BATCH_MATMUL": batch_matmul,
    "FULLY_CONNECTED": fully_connected,
    "MAX_POOL_2D": max_pool_2d,
}
