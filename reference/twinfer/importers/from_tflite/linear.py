"""Convolution, pooling and matrix products. Images are channels last."""

import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tflite

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.graph.types import DataLayout, Shape
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.recipes.elementwise import rounded_once
from twinfer.importers.recipes.linear import matmul, padded_same
from twinfer.importers.recipes.movement import reshape
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_FILTER_AXES = (0, 3, 1, 2)
_DEPTHWISE_AXES = (3, 0, 1, 2)
"""The permutations from the file's weights to the graph's."""
_MEDIAPIPE_OPTIONS = struct.Struct("<3i")
_MEDIAPIPE_SAME = 1


def filter_lowerings(apply: Callable[..., Value]) -> dict[str, Lowering]:
    """The convolutions, which `apply(node, options, op, x, weights, bias)` computes."""

    def conv(node: TfliteNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
        if node.kind == "CONV_2D":
            options, weights = node.options(tflite.Conv2DOptions), weights.transpose(_FILTER_AXES)
        else:
            options = node.options(tflite.DepthwiseConv2DOptions)
            weights = weights.transpose(_DEPTHWISE_AXES)
        return apply(node, options, _convolution(options, x, weights), x, weights, bias)

    def transposed(
        node: TfliteNode, shape: Value, weights: Value, x: Value, bias: Value | None = None
    ) -> Value:
        options = node.options(tflite.TransposeConvOptions)
        weights = weights.transpose(_FILTER_AXES)
        op = _transposed_convolution(options, x, weights, shape)
        return apply(node, options, op, x, weights, bias)

    return {"CONV_2D": conv, "DEPTHWISE_CONV_2D": conv, "TRANSPOSE_CONV": transposed}


def transpose_conv_with_bias(node: TfliteNode, x: Value, weights: Value, bias: Value) -> Value:
    """MediaPipe's operator. Its options are three int32: the padding, and the strides, W first."""
    options, weights = node.custom_options, weights.transpose(_FILTER_AXES)
    require(len(options) >= _MEDIAPIPE_OPTIONS.size, "its options are missing")
    padding, columns, rows = _MEDIAPIPE_OPTIONS.unpack_from(options)
    window = ops.Window(weights.shape[2:], (rows, columns))
    if padding == _MEDIAPIPE_SAME:
        x.require_rank(4, 4)
        window = padded_same(window, x.shape[1:3])
    return _floats(x).apply(ops.ConvTranspose(window, layout=DataLayout.NHWC), weights, bias)


def fully_connected(node: TfliteNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    options = node.options(tflite.FullyConnectedOptions)
    y = matmul(dense_rows(options, _floats(x), weights), weights.transpose((1, 0)))
    return activated(y if bias is None else y + bias.reshape(weights.shape[:1]), options)


def batch_matmul(node: TfliteNode, a: Value, b: Value) -> Value:
    return matmul(*matrices(node, _floats(a), b))


def _convolution(options: Any, x: Value, weights: Value) -> ops.Conv:
    x.require_rank(4, 4)
    require(weights.shape[1] > 0, "the weights have no input channel")
    dilations = (options.DilationHFactor(), options.DilationWFactor())
    window = _window(options, x.shape[1:-1], weights.shape[2:], dilations)
    is_depthwise = isinstance(options, tflite.DepthwiseConv2DOptions)
    require(weights.shape[1] == 1 or not is_depthwise, "the weights' first axis must be 1")
    return ops.Conv(window, x.shape[-1] // weights.shape[1], DataLayout.NHWC)


def _transposed_convolution(
    options: Any, x: Value, weights: Value, shape: Value
) -> ops.ConvTranspose:
    """The primitive, padded like the convolution that leads from its output to its input."""
    x.require_rank(4, 4)
    extents = shape.integers("an output shape")
    fits = len(extents) == 4 and (extents[0], extents[3]) == (x.shape[0], weights.shape[0])
    require(fits, f"the output shape {list(extents)} differs in batch or channels")
    wanted = extents[1:3]
    window = _window(options, wanted, weights.shape[2:])
    full = window.spread(x.shape[1:3])
    pads = tuple((a, n - a - size) for (a, _), n, size in zip(window.pads, full, wanted))
    return ops.ConvTranspose(replace(window, pads=pads), layout=DataLayout.NHWC)


def dense_rows(options: Any, x: Value, weights: Value) -> Value:
    if options.WeightsFormat() != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise UnsupportedError("with shuffled weights")
    weights.require_rank(2, 2)
    x.require_rank(1)
    return x if options.KeepNumDims() else reshape(x, (-1, weights.shape[-1]))


def matrices(node: TfliteNode, a: Value, b: Value) -> tuple[Value, Value]:
    options = node.options(tflite.BatchMatMulOptions)
    return (
        a.swap_axes(-1, -2) if options.AdjX() else a,
        b.swap_axes(-1, -2) if options.AdjY() else b,
    )


def pool_window(options: Any, x: Value) -> ops.Window:
    window = _window(options, x.shape[1:-1], (options.FilterHeight(), options.FilterWidth()))
    x.builder.admit_op(ops.MaxPool(window, DataLayout.NHWC), x.name)
    return window


def _floats(x: Value) -> Value:
    if x.dtype.kind != "f":
        raise UnsupportedError(f"on {x.dtype} tensors without a scale")
    return x


def _window(options: Any, extents: Shape, kernel: Shape, dilations: Shape = ()) -> ops.Window:
    require(len(extents) == len(kernel) == 2, "it needs 4-D tensors")
    padding = options.Padding()
    require(
        padding in (tflite.Padding.SAME, tflite.Padding.VALID), f"there is no padding {padding}"
    )
    window = ops.Window(kernel, (options.StrideH(), options.StrideW()), dilations)
    return padded_same(window, extents) if padding == tflite.Padding.SAME else window


def _filter(node: TfliteNode, options: Any, op: ops.Filter, x: Value, *others: Value) -> Value:
    return activated(_floats(x).apply(op, *others), options)


def _pool(primitive: type[ops.Pool]) -> Lowering:
    def lower(node: TfliteNode, x: Value) -> Value:
        options = node.options(tflite.Pool2DOptions)
        return activated(x.apply(primitive(pool_window(options, x), DataLayout.NHWC)), options)

    return lower


LOWERINGS: dict[str, Lowering] = {
    **filter_lowerings(_filter),
    "AVERAGE_POOL_2D": _pool(ops.AveragePool),
    "BATCH_MATMUL": batch_matmul,
    "FULLY_CONNECTED": rounded_once(fully_connected),
    "MAX_POOL_2D": _pool(ops.MaxPool),
    "custom operator Convolution2DTransposeBias": transpose_conv_with_bias,
}
