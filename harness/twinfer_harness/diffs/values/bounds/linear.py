"""Convolutions and matrix products."""

import functools
import math
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import affine, sums
from twinfer_harness.diffs.values.bounds.windows import under_window
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.float32 import finite_part


def convolution(
    op: ops.Filter, context: Context, x: Estimate, weights: Estimate, bias: Estimate | None = None
) -> Estimate:
    count = weights.value.shape[1] * _taps_per_output(op)
    product, terms = functools.partial(_product, op), functools.partial(_filter_terms, op)
    total = sums.sum_of_products(product, terms, count, context, x, weights)
    along_channels = op.layout.pack(1, -1, (1,) * len(op.window.kernel))
    if (strange := ~np.isfinite(weights.value)).any():
        # Where such a weight falls on no input, one kernel skips it and another multiplies by 0.
        on_inputs = product(np.ones(x.value.shape), strange.astype(np.float64))
        total = total.unbounded(
            on_inputs < strange.reshape(len(strange), -1).sum(1).reshape(along_channels)
        )
    if bias is None:
        return _unbiased(total)

    bias = bias.as_operand(context)
    shift = bias.value.astype(np.float64).reshape(along_channels)
    added = affine.Affine(1, shift=shift, shift_magnitude=np.abs(finite_part(shift)))
    total = affine.fold(total, added, context)
    if bias.error is None:
        return total
    bound, variance = (part.reshape(along_channels) for part in sums.in_full(bias))
    return total.with_error(Error(bound, variance))


def matmul(op: ops.MatMul, context: Context, a: Estimate, b: Estimate) -> Estimate:
    product, count = functools.partial(_product, op), a.value.shape[-1]
    return _unbiased(sums.sum_of_products(product, _matmul_terms, count, context, a, b))


def _unbiased(total: Estimate) -> Estimate:
    """Count the addition of a bias even without one: folding batch norm brings one."""
    assert total.open_sum
    return replace(total, open_sum=replace(total.open_sum, roundings=total.open_sum.roundings + 1))


def _product(op: ops.Op, a: Array, b: Array) -> Array:
    return exact(op, [a, b])[0]


def _taps_per_output(op: ops.Filter) -> int:
    window = op.window
    if isinstance(op, ops.Conv):
        return math.prod(window.kernel)
    return math.prod(
        math.ceil(size * math.gcd(stride, dilation) / stride)
        for size, stride, dilation in zip(window.kernel, window.strides, window.dilations)
    )


def _filter_terms(op: ops.Filter, x: Array, weights: Array, at: tuple[Array, ...]) -> Array:
    outputs, depth = weights.shape[:2]
    _, channel, _ = op.layout.unpack(at)
    channels = (channel // (outputs // op.groups) * depth)[:, None] + np.arange(depth)
    read = under_window(x, op.window, op.layout, at, channels, isinstance(op, ops.ConvTranspose))
    products = np.multiply(read, weights[channel].reshape(read.shape), dtype=np.float64)
    return np.asarray(products.reshape(len(channel), -1))


def _matmul_terms(a: Array, b: Array, at: tuple[Array, ...]) -> Array:
    *batch, row, column = at
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = np.broadcast_to(a, leading + a.shape[-2:])[*batch, row]
    columns = np.broadcast_to(b, leading + b.shape[-2:]).swapaxes(-1, -2)[*batch, column]
    return np.asarray(np.multiply(rows, columns, dtype=np.float64))
