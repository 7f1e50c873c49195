"""Continuous elementwise functions: how steep each is, and how well OpenCL must compute it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds.selection import flushed_ties, is_subnormal
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, correlated, rounding
from twinfer_harness.diffs.values.float32 import U, finite_part, largest

Slopes = Sequence[Array | None]
"""For each operand, the most that the result moves per unit of its error. None stands for 1."""
Accuracy = Callable[[Estimate, Sequence[Estimate], Context], Error]
"""The function's own error, from its result and its operands."""


@dataclass(frozen=True)
class Continuous:
    slopes: Callable[..., Slopes]
    """Takes the operands and the parameters. The slopes hold across the operands' bounds."""
    accuracy: Accuracy | None = None
    nonnegative: Callable[..., bool] = lambda *_: False
    """Takes the same arguments."""


def _within(ulps: float) -> Accuracy:
    return lambda y, _, context: rounding(y, ulps, context)


def _quotient_slopes(a: Estimate, b: Estimate) -> Slopes:
    size = np.abs(b.value, dtype=np.float64)
    least = np.maximum(size - b.bound, 0)
    return 1 / least, np.abs(a.value) / (size * least)


def _max_slopes(a: Estimate, b: Estimate) -> Slopes:
    lead, margin = np.subtract(a.value, b.value, dtype=np.float64), a.bound + b.bound
    return lead > -margin, lead < margin


def _clamp_slopes(x: Estimate, low: float, high: float) -> Slopes:
    inside = x.value + x.bound > low
    return [inside if high == math.inf else inside & (x.value - x.bound < high)]


def _prelu_slopes(x: Estimate, slope: Estimate) -> Slopes:
    steepest = np.maximum(x.value + x.bound > 0, np.where(x.value < x.bound, slope.reach, 0))
    return steepest, np.maximum(-x.value, 0)


def _prelu_accuracy(y: Estimate, operands: Sequence[Estimate], context: Context) -> Error:
    x = operands[0]
    return rounding(y, 0.5, context).scaled(x.value < x.bound)


def _sqrt_slopes(x: Estimate) -> Slopes:
    low, _, _ = x.extremes()
    return [1 / np.maximum(np.sqrt(x.value, dtype=np.float64) + np.sqrt(low), np.sqrt(x.bound))]


def _log_slope(x: Estimate, offset: float) -> Array:
    return np.asarray(1 / np.maximum(x.extremes()[0] + offset, 0))


def _wave_slope(derivative: Callable[[Array], Array], x: Estimate) -> Array:
    return np.asarray(np.minimum(np.abs(derivative(x.value.astype(np.float64))) + x.bound, 1))


def _tan_slope(x: Estimate) -> Array:
    least_cosine = np.maximum(np.abs(np.cos(x.value, dtype=np.float64)) - x.bound, 0)
    return np.asarray(1 / np.square(least_cosine))


def _nearest(x: Estimate) -> Array:
    """The least magnitude that `x` may have."""
    return np.asarray(np.maximum(np.abs(x.value, dtype=np.float64) - x.bound, 0))


def _arcsine_slopes(x: Estimate) -> Slopes:
    return [1 / np.sqrt(_below_one(x))]


def _below_one(x: Estimate) -> Array:
    """The least that 1 − x² may be, for a function that ends at ±1."""
    return np.asarray(np.maximum(1 - np.square(x.reach, dtype=np.float64), 0))


def _acosh_slopes(x: Estimate) -> Slopes:
    return [1 / np.sqrt(np.maximum(np.square(_nearest(x)) - 1, 0))]


def _erf_slope(x: Estimate) -> Array:
    return np.asarray(2 / math.sqrt(math.pi) * np.exp(-np.square(_nearest(x))))


def _power_slopes(base: Estimate, exponent: Estimate) -> Slopes:
    """The steepest secants: a power is monotonic in each operand, on either side of zero."""
    x, y = base.value.astype(np.float64), exponent.value.astype(np.float64)
    bases = base.extremes() if base.error else (x,)
    ends = exponent.extremes() if exponent.error else (y,)
    nominal = x**y
    changes = (
        functools.reduce(np.maximum, (np.abs(at**y - nominal) for at in bases)),
        functools.reduce(np.maximum, (np.abs(at**end - at**y) for at in bases for end in ends)),
    )
    return [
        np.where(operand.bound > 0, change / operand.bound, 0)
        for operand, change in zip((base, exponent), changes)
    ]


def _sigmoid_slope(x: Estimate, stretch: float = 1) -> Array:
    decay = np.exp(-stretch * np.maximum(np.abs(x.value) - x.bound, 0))
    return np.asarray(decay / np.square(1 + decay))


def _sigmoid_accuracy(y: Estimate, _: Sequence[Estimate], context: Context) -> Error:
    """An exponential, an addition, a division and perhaps a multiplication."""
    ulps = np.array([3, 0.5, 2.5, 0.5])
    size = finite_part(y.reach)
    unit = 2 * U * np.where(size > 0, np.maximum(size, context.tiny), 0)
    return Error(ulps.sum() * unit, np.square(ulps).sum() * np.square(unit))


CONTINUOUS: dict[Function, Continuous] = {
    Function.ADD: Continuous(lambda a, b: (None, None), _within(0.5)),
    Function.SUB: Continuous(lambda a, b: (None, None), _within(0.5)),
    Function.MUL: Continuous(
        lambda a, b: (b.reach, np.abs(a.value)), _within(0.5), lambda a, b: a.value is b.value
    ),
    Function.DIV: Continuous(_quotient_slopes, _within(2.5)),
    Function.MAX: Continuous(_max_slopes),
    Function.MIN: Continuous(lambda a, b: _max_slopes(b, a)),
    Function.PRELU: Continuous(_prelu_slopes, _prelu_accuracy),
    Function.CLAMP: Continuous(_clamp_slopes, None, lambda x, low, high: min(low, high) >= 0),
    Function.ABS: Continuous(lambda x: [None], None, lambda x: True),
    Function.NEG: Continuous(lambda x: [None]),
    Function.SQRT: Continuous(_sqrt_slopes, _within(3), lambda x: True),
    Function.EXP: Continuous(lambda x: [np.exp(x.value + x.bound)], _within(3), lambda x: True),
    Function.EXPM1: Continuous(lambda x: [np.exp(x.value + x.bound)], _within(3)),
    Function.LOG: Continuous(lambda x: [_log_slope(x, 0)], _within(3)),
    Function.LOG1P: Continuous(lambda x: [_log_slope(x, 1)], _within(2)),
    Function.SIN: Continuous(lambda x: [_wave_slope(np.cos, x)], _within(4)),
    Function.COS: Continuous(lambda x: [_wave_slope(np.sin, x)], _within(4)),
    Function.TAN: Continuous(lambda x: [_tan_slope(x)], _within(5)),
    Function.ASIN: Continuous(_arcsine_slopes, _within(4)),
    Function.ACOS: Continuous(_arcsine_slopes, _within(4)),
    Function.ATAN: Continuous(lambda x: [1 / (1 + np.square(_nearest(x)))], _within(5)),
    Function.SINH: Continuous(lambda x: [np.cosh(x.reach)], _within(4)),
    Function.COSH: Continuous(lambda x: [np.sinh(x.reach)], _within(4), lambda x: True),
    Function.ASINH: Continuous(lambda x: [1 / np.hypot(1, _nearest(x))], _within(4)),
    Function.ACOSH: Continuous(_acosh_slopes, _within(4)),
    Function.ATANH: Continuous(lambda x: [1 / _below_one(x)], _within(5)),
    Function.ERF: Continuous(lambda x: [_erf_slope(x)], _within(16)),
    Function.POW: Continuous(
        _power_slopes,
        _within(16),
        lambda a, b: a.nonnegative or (b.error is None and not (b.value % 2).any()),
    ),
    Function.SIGMOID: Continuous(lambda x: [_sigmoid_slope(x)], _sigmoid_accuracy, lambda x: True),
    Function.TANH: Continuous(lambda x: [4 * _sigmoid_slope(x, 2)], _within(5)),
}

_CHOOSING = (Function.MAX, Function.MIN, Function.PRELU, Function.CLAMP)
"""These compare, and may then pass an operand on as it is."""


def continuous(op: ops.Elementwise, context: Context, *given: Estimate) -> Estimate:
    row = CONTINUOUS[op.function]
    operands = [x.as_operand(context) for x in given]
    (value,) = exact(op, [x.value for x in operands])
    result = Estimate(value, nonnegative=row.nonnegative(*operands, *op.parameters))
    if any(x.error for x in operands):
        inherited = (
            x.error if x.error is None or slope is None else x.error.scaled(slope)
            for x, slope in zip(operands, row.slopes(*operands, *op.parameters))
        )
        result = result.with_error(correlated(*inherited))
    if not all(x.verbatim is True for x in operands):
        result = _at_singularities(op, result, operands)
    if op.function in _CHOOSING and any(x.error for x in operands):
        subnormal = functools.reduce(np.logical_or, (is_subnormal(x.value, context) for x in given))
        result = result.with_error(flushed_ties(subnormal, value))
    if op.function in (Function.ADD, Function.SUB):
        result = _unless_contracted(op, result, given, operands)
    return result.with_error(row.accuracy(result, operands, context) if row.accuracy else None)


def _at_singularities(op: ops.Op, y: Estimate, operands: Sequence[Estimate]) -> Estimate:
    """Where slopes say nothing, a result is either the same for all operands, or unbounded."""
    if not all(math.isfinite(largest(x.bound)) for x in operands):
        unknown = np.asarray(sum(~np.isfinite(x.bound) for x in operands)) > 0
    else:
        unknown = np.zeros((), bool)
    singular = ~np.isfinite(y.value)
    if not math.isfinite(largest(y.bound)):
        singular = singular | ~np.isfinite(y.bound)
    if singular.any():
        for corner in itertools.product(*(x.extremes() for x in operands)):
            (there,) = exact(op, corner)
            same = (there == y.value) | (np.isnan(there) & np.isnan(y.value))
            unknown = unknown | (singular & ~same)
        if y.error:
            error = Error(np.where(singular, 0, y.bound), np.where(singular, 0, y.error.variance))
            y = replace(y, error=error)
    return y.unbounded(unknown)


def _unless_contracted(
    op: ops.Op, y: Estimate, given: Sequence[Estimate], operands: Sequence[Estimate]
) -> Estimate:
    """A product that overflows on its own need not do so inside a fused multiply-add."""
    if all(before.value is after.value for before, after in zip(given, operands)):
        return y
    fused = exact(op, [x.value for x in given])[0].astype(np.float32)
    return y.unbounded(~np.isfinite(y.value) & ~np.isnan(fused) & (fused != y.value))
