"""Resampling, from tables of indices and weights that are worked out at load."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from twinfer.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.ops import Interpolation, Nearest, Sampling
from twinfer.graph.types import Array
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


def _filter(op: ops.Resize, t: Fraction) -> Fraction:
    if op.interpolation is Interpolation.LINEAR:
        return max(1 - t, Fraction(0))
    a = Fraction(op.cubic_coefficient)
    if t <= 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else Fraction(0)


def _filter_tables(op: ops.Resize, sampling: Sampling, extent: int) -> tuple[Array, Array]:
    """Indices and weights, each [outputs, taps]."""
    reach = math.ceil(sampling.stretch * (2 if op.interpolation is Interpolation.CUBIC else 1))
    numerators, d = _positions(sampling)
    indices, weights = [], []
    for numerator in numerators:
        taps = range(numerator // d - reach + 1, numerator // d + reach + 1)
        row = [
            _filter(op, Fraction(abs(tap * d - numerator), d) / sampling.stretch)
            if 0 <= tap < extent or not op.exclude_outside
            else Fraction(0)
            for tap in taps
        ]
        total = sum(row) or 1
        indices.append([min(max(tap, 0), extent - 1) for tap in taps])
        weights.append([float(weight / total) for weight in row])
    return np.array(indices, np.int32), np.array(weights)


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
        at = code.index("source", code.load(table + entry, 1), extent)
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
