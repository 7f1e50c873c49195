"""Resampling, from tables of indices and weights that are worked out at load."""

import math
from collections.abc import Sequence

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.ops import Interpolation, Nearest, Sampling
from twinfer.graph.types import Array
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point
from twinfer_accel.kernels.movement import by_lanes


def _positions(sampling: Sampling) -> tuple[list[int], int]:
    """The source coordinates, as numerators over one denominator."""
    denominator = math.lcm(sampling.start.denominator, sampling.step.denominator)
    start, step = int(sampling.start * denominator), int(sampling.step * denominator)
    return [start + output * step for output in range(sampling.size)], denominator


def _nearest_table(nearest: Nearest, sampling: Sampling, extent: int) -> Array:
    numerators, d = _positions(sampling)
    bias = {Nearest.FLOOR: 0, Nearest.CEIL: 2 * d - 1, Nearest.HALF_UP: d, Nearest.HALF_DOWN: d - 1}
    picked = [(2 * numerator + bias[nearest]) // (2 * d) for numerator in numerators]
    return np.array([min(max(index, 0), extent - 1) for index in picked], np.int32)


def _filter(op: ops.Resize, t: Array) -> Array:
    """The weight at distance `t`. The cubic is factored, so that it is exactly 0 at 1 and 2."""
    if op.interpolation is Interpolation.LINEAR:
        return np.asarray((1 - t).clip(0))
    a = op.cubic_coefficient
    return np.asarray(
        np.select([t <= 1, t < 2], [(a + 2) * t**2 - t - 1, a * (t - 2) ** 2]) * (t - 1)
    )


@np.errstate(all="ignore")
def _filter_tables(op: ops.Resize, sampling: Sampling, extent: int) -> tuple[Array, Array]:
    """Indices and weights, each [outputs, taps]."""
    reach = math.ceil(sampling.stretch * (2 if op.interpolation is Interpolation.CUBIC else 1))
    numerators, d = _positions(sampling)
    cells = np.array([min(max(n // d, -reach - 1), extent + reach) for n in numerators], np.int64)
    shares = np.array([n % d / d for n in numerators])
    offsets = np.arange(1 - reach, reach + 1)
    taps = cells[:, None] + offsets
    weights = _filter(op, np.abs(offsets - shares[:, None]) / float(sampling.stretch))
    if op.exclude_outside:
        weights[(taps < 0) | (taps >= extent)] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return taps.clip(0, extent - 1).astype(np.int32), weights / np.where(totals, totals, 1)


def resize(kernel: Fused, op: ops.Resize, component: KernelComponent, point: Point) -> str:
    (x,) = component.sources
    axes = [(axis, sampling) for axis, sampling in enumerate(op.axes) if sampling]
    if any(point.varies(point.coords[axis]) for axis, _ in axes):
        return by_lanes(kernel, component, point)
    value = _sample(kernel, op, x, axes, point)
    if op.extrapolation is None:
        return value
    inside = []
    for axis, sampling in axes:
        numerators, d = _positions(sampling)
        last = (kernel.shape(x)[axis] - 1) * d
        kept = [output for output, at in enumerate(numerators) if 0 <= at <= last]
        inside += point.coords[axis].within(min(kept, default=0), max(kept, default=-1) + 1)
    m = kernel.math(x, point)
    return m.let(f"({' && '.join(inside) or 1}) ? {value} : {m.number(op.extrapolation)}")


def _sample(
    kernel: Fused, op: ops.Resize, x: int, axes: Sequence[tuple[int, Sampling]], point: Point
) -> str:
    """Resample along the first of `axes` what the others give."""
    if not axes:
        return kernel.value(x, point)
    (axis, sampling), code = axes[0], kernel.code
    extent, output, key = kernel.shape(x)[axis], point.coords[axis], (op, x, axis)

    def source(table: Address, entry: Index) -> str:
        at = code.index("source", access.load(code, table + entry, 1), extent)
        coords = (*point.coords[:axis], at, *point.coords[axis + 1 :])
        return _sample(kernel, op, x, axes[1:], point.at(coords))

    if op.interpolation is Interpolation.NEAREST:
        return source(
            kernel.table(key, lambda: _nearest_table(op.nearest, sampling, extent)), output
        )
    indices, weights = _filter_tables(op, sampling, extent)
    m, taps = kernel.math(x, point), indices.shape[1]
    total = m.let(m.number(0))
    with code.loop("tap", taps) as tap:
        entry = output * taps + tap
        table = kernel.table((*key, "weights"), lambda: weights.astype(m.dtype))
        weight = kernel.load(table + entry, Point(()))
        with code.when([f"{weight} != 0"]):
            value = source(kernel.table(key, lambda: indices), entry)
            code.accumulate(total, splat(weight, m.dtype, m.width), value, m.dtype)
    return total
