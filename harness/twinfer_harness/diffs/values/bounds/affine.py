"""Scales and shifts by constants, which a backend may fold into the sum before them."""

from dataclasses import dataclass

import numpy as np

from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, OpenSum, independent
from twinfer_harness.diffs.values.float32 import OVERFLOW, SMALL, U, finite_part, largest

DIVISION_ROUNDINGS = 5
"""2.5 ULP are at most five times u. That also covers multiplying by a rounded reciprocal."""


@dataclass(frozen=True)
class Affine:
    """x × scale + shift. None stands for no scale, or no shift."""

    roundings: int
    scale: Array | None = None
    shift: Array | None = None
    shift_magnitude: Array | None = None
    """The sum of the shift's absolute terms, if it has several."""


def is_foldable(x: Estimate) -> bool:
    """Whether `x` is a constant, and far enough from overflow for folding to be sound."""
    return x.constant and largest(np.abs(x.value)) < 1 / SMALL


def as_affine(function: Function, a: Estimate, b: Estimate) -> tuple[Estimate, Affine] | None:
    """A binary function with a constant operand, as its other operand and a map."""
    if not (is_foldable(b) or is_foldable(a)):
        return None
    x, other = (a, b) if is_foldable(b) else (b, a)
    constant = other.value.astype(np.float64)
    if function is Function.ADD:
        return x, Affine(1, shift=constant)
    if function is Function.SUB:
        return x, Affine(1, shift=-constant) if x is a else Affine(1, -np.ones(()), constant)
    if function is Function.MUL:
        return x, Affine(1, scale=constant)
    if function is Function.DIV and x is a and x.open_sum and (np.abs(constant) > SMALL).all():
        return x, Affine(DIVISION_ROUNDINGS, scale=1 / constant)
    return None


def fold(x: Estimate, affine: Affine, context: Context, at_least: int = 0) -> Estimate:
    """Expand the open sum of `x` through `affine`. Any other `x` opens a sum of one term.

    `x` is taken to have gone through `at_least` so many roundings.
    """
    if x.open_sum:
        terms, at_least = x.open_sum, max(at_least, 1)
    else:
        x = x.as_operand(context)
        terms = OpenSum(finite_part(x.reach), 0, 1)
    value, error = x.value, x.error
    magnitude, underflows = terms.magnitude, terms.underflows
    overflows = absorbed = np.zeros((), bool)

    if affine.scale is not None:
        gain = np.abs(affine.scale)
        flushed = _flushing(gain, context)
        error = independent(error and error.scaled(gain), flushed and flushed.scaled(magnitude))
        if not largest(magnitude) < OVERFLOW / 2:
            # Scaling first avoids an overflow that scaling last suffers.
            overflows = (magnitude * (1 + U * terms.roundings) >= OVERFLOW) & (gain < 1)
            overflows = overflows & (x.open_sum is not None) & ~np.isnan(value)
        value, magnitude = value * affine.scale, magnitude * gain
        underflows = underflows * np.maximum(gain, 1)
    if affine.shift is not None:
        size = np.abs(affine.shift) if affine.shift_magnitude is None else affine.shift_magnitude
        error = independent(error, _flushing(size, context))
        if context.retest and x.open_sum:
            # Terms of a few ULP of the shift are all rounded the same way when added to it.
            absorbed = magnitude < 4 * U * size * terms.roundings
        value, magnitude = value + affine.shift, magnitude + size

    roundings = np.maximum(terms.roundings, at_least) + affine.roundings
    whole = _stays_whole(x, affine) and largest(magnitude) <= 1 / U
    open_sum = OpenSum(magnitude, roundings, underflows + 2, whole)
    result = Estimate(np.asarray(value), error, open_sum)
    return result.unbounded(np.asarray(overflows)).without_variance(np.asarray(absorbed))


def _stays_whole(x: Estimate, affine: Affine) -> bool:
    """Whether this only adds or multiplies whole numbers, as an attention mask's scaling does."""
    if affine.roundings != 1 or not (x.open_sum.whole if x.open_sum else x.error is None):
        return False
    terms = (term for term in (affine.scale, affine.shift, x.value) if term is not None)
    return all(map(is_whole, terms))


def is_whole(x: Array) -> bool:
    return np.array_equal(x, np.rint(x))


def _flushing(size: Array, context: Context) -> Error | None:
    """The error of a constant that may be flushed."""
    loss = np.where(size < context.tiny, size, 0)
    return Error.of(loss) if loss.any() else None
