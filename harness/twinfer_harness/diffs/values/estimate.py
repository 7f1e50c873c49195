"""What is known of a tensor inside a piece: its exact value, and how far a device may stray."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.batches import joined
from twinfer_harness.diffs.values.float32 import OVERFLOW, SMALL, TINY, U, largest, ulp


class NoBoundError(Exception):
    """The harness knows no bound for an operator."""


@dataclass(frozen=True)
class Context:
    """What one evaluation of a piece assumes."""

    tiny: float = TINY
    """Magnitudes below this may be flushed. With 0, nothing is allowed for underflow."""
    retest: bool = False
    """Look for roundings that are not independent, which is too slow to do every time."""


@dataclass(frozen=True)
class Error:
    """Both arrays broadcast to the tensor's shape.

    A bound that is not finite means that the element may be anything. A variance of NaN keeps
    the element out of the RMS test.
    """

    bound: Array
    variance: Array

    @classmethod
    def of(cls, allowance: Array) -> "Error":
        return cls(allowance, np.square(allowance))

    def plus(self, other: "Error") -> "Error":
        return Error(self.bound + other.bound, self.variance + other.variance)

    def scaled(self, gain: Array) -> "Error":
        return Error(self.bound * gain, self.variance * gain * gain)

    def zero_at(self, where: Array) -> "Error":
        return Error(np.where(where, 0, self.bound), np.where(where, 0, self.variance))


def independent(*errors: Error | None) -> Error | None:
    """The sum of errors that arise separately."""
    present = list(filter(None, errors))
    return functools.reduce(Error.plus, present) if present else None


def correlated(*errors: Error | None) -> Error | None:
    """The sum of errors that may share a cause, as those of x + x do."""
    present = list(filter(None, errors))
    if len(present) < 2:
        return independent(*present)
    deviation = sum(np.sqrt(error.variance) for error in present)
    return Error(np.asarray(sum(error.bound for error in present)), np.square(deviation))


@dataclass(frozen=True)
class OpenSum:
    """Roundings not yet charged, since a backend may fold the next nodes into the sum."""

    magnitude: Array
    """S, the sum of the finite terms' absolute values."""
    roundings: Array | float
    """K + c, the most roundings that one term goes through."""
    underflows: Array | float
    """How many times the smallest normal number may be lost to flushing."""
    whole: bool = False
    """All terms are whole numbers that float32 holds, and so are their sums: none is rounded."""


@dataclass(frozen=True)
class Estimate:
    value: Array
    """The exact result. It may exceed float32's range until an operator reads it."""
    error: Error | None = None
    """None if the device must hold `value` itself, apart from `open_sum`."""
    open_sum: OpenSum | None = None
    verbatim: Array | bool = False
    """Where only data movement has touched the bits: no flushing, and zero keeps its sign."""
    constant: bool = False
    """Exact, and known to a backend when it loads the model."""
    nonnegative: bool = False
    """No error can make the device's value negative."""
    draws: float = math.inf
    """In a retest, the fewest independent errors that the elements' errors may stem from."""
    cases: tuple[Array, ...] = ()
    """If any, each element is that of one of these. They lie within the bound."""
    blindness: str = ""
    """For a whole piece, why a fault in one of its nodes could not show, if that is so."""

    @property
    def bound(self) -> Array:
        return self.error.bound if self.error else np.zeros(())

    @property
    def variance(self) -> Array:
        return self.error.variance if self.error else np.zeros(())

    @property
    def reach(self) -> Array:
        """The largest magnitude that the device may hold."""
        size = np.abs(self.value, dtype=np.float64)
        return np.asarray(size + self.error.bound if self.error else size)

    def part(self, span: slice) -> "Estimate":
        """Some entries of the first axis, for an estimate with no open sum."""

        def cut(array: Array) -> Array:
            return np.broadcast_to(array, self.value.shape)[span]

        return replace(
            self,
            value=self.value[span],
            error=self.error and Error(cut(self.bound), cut(self.variance)),
            verbatim=self.verbatim if isinstance(self.verbatim, bool) else cut(self.verbatim),
            cases=tuple(map(cut, self.cases)),
        )

    def with_error(self, error: Error | None) -> "Estimate":
        """This estimate, with a further error that is independent of its own."""
        return replace(self, error=independent(self.error, error), cases=()) if error else self

    def unbounded(self, where: Array) -> "Estimate":
        """This estimate, with nothing known of some elements."""
        if not where.any():
            return self
        return replace(self, verbatim=self.verbatim & ~where).with_error(
            Error.of(np.where(where, np.inf, 0))
        )

    def overflowed(self, where: Array) -> "Estimate":
        """This estimate, with some elements exactly infinite."""
        value = np.where(where, np.copysign(np.inf, self.value), self.value)
        return replace(self, value=value, error=self.error and self.error.zero_at(where), cases=())

    def without_variance(self, where: Array) -> "Estimate":
        """This estimate, with some elements kept out of the RMS test."""
        if not where.any():
            return self
        return self.with_error(Error(np.zeros(()), np.where(where, np.nan, 0)))

    def extremes(self) -> tuple[Array, Array, Array]:
        """The lowest value that the device may hold, zero if that lies between, the highest."""
        if self.cases:
            low, high = (end(self.cases, axis=0).astype(np.float64) for end in (np.min, np.max))
            return low, np.where((low < 0) & (high > 0), 0, low), high
        value = self.value.astype(np.float64, copy=False)
        # Written so that a zero of free sign spans −0 to +0.
        low = np.where(self.verbatim, value, -(self.bound - value))
        high = np.where(self.verbatim, value, value + self.bound)
        if self.nonnegative:
            low = np.where(low < 0, -0.0, low)
        return low, np.where((low < 0) & (high > 0), 0, low), high

    def as_result(self, context: Context) -> "Estimate":
        """What the device may store: any open sum charged, and computed subnormals flushable."""
        if self.verbatim is True:
            return self
        return _flushed(_settled(self, context), context, spared=self.verbatim)

    def as_operand(self, context: Context) -> "Estimate":
        """What arithmetic may read: also with stored subnormals flushable, and overflow done."""
        if self.value.dtype.kind != "f":
            return self
        return _saturated(_flushed(_settled(self, context), context, spared=False))


def stacked(parts: Sequence[Estimate]) -> Estimate:
    """Estimates with no open sum and no cases, one after the other along the first axis."""

    def whole(arrays: Sequence[Array | bool]) -> Array:
        return joined([np.broadcast_to(a, x.value.shape) for a, x in zip(arrays, parts)])

    error, verbatim = None, parts[0].verbatim
    if any(x.error for x in parts):
        error = Error(whole([x.bound for x in parts]), whole([x.variance for x in parts]))
    if any(x.verbatim is not verbatim for x in parts):
        verbatim = whole([x.verbatim for x in parts])
    value = joined([x.value for x in parts])
    return Estimate(value, error, None, verbatim, nonnegative=all(x.nonnegative for x in parts))


def rounding(x: Estimate, ulps: float, context: Context) -> Error:
    """The error of delivering `x` to within some units in the last place."""
    allowance = ulps * ulp(x.reach, context.tiny)
    if ulps == 0.5:
        allowance = capped(allowance, x, np.float32)
    if not math.isfinite(largest(allowance)):
        allowance = np.where(np.isfinite(x.value), allowance, 0)
    return Error.of(allowance)


def capped(allowance: Array, x: Estimate, dtype: type[np.floating[Any]]) -> Array:
    """Rounding to nearest moves a value no further than to an exact result that `dtype` holds."""
    return np.where(x.value.astype(dtype) == x.value, np.minimum(allowance, x.bound), allowance)


def _settled(x: Estimate, context: Context) -> Estimate:
    if x.open_sum is None:
        return x
    magnitude, count = x.open_sum.magnitude, np.asarray(x.open_sum.roundings)
    closed = replace(x, open_sum=None)
    if x.open_sum.whole:
        return closed
    if (count == 1).all():
        return closed.with_error(rounding(closed, 0.5, context))

    unit = U * magnitude
    own = Error(count * unit, count * np.square(unit))
    floor = context.tiny * x.open_sum.underflows
    if largest(np.asarray(floor)) > U * float(np.min(unit, where=unit > 0, initial=np.inf)):
        own = own.plus(Error.of(np.where(magnitude > 0, floor, 0)))
    if (count <= 1).any():
        single = rounding(closed, 0.5, context).scaled(count)
        own = Error(
            np.where(count <= 1, single.bound, own.bound),
            np.where(count <= 1, single.variance, own.variance),
        )
    closed = closed.with_error(own)
    if largest(magnitude) + largest(closed.bound) < OVERFLOW:
        return closed
    # Whether a partial sum overflows depends on the order, unless all terms share a sign.
    one_sign = np.isfinite(x.value) & (magnitude - np.abs(x.value) <= closed.bound)
    risky = (magnitude + closed.bound >= OVERFLOW) & (count > 1)
    return closed.unbounded(risky & ~one_sign & ~np.isnan(x.value))


def _flushed(x: Estimate, context: Context, spared: Array | bool) -> Estimate:
    """Widen the bound to reach zero wherever the device's value may be subnormal."""
    if x.value.dtype.kind != "f":
        return x
    small = (x.value < SMALL) & (x.value > -SMALL) & (x.value != 0)
    if not small.any():
        return x
    size = np.abs(x.value, dtype=np.float64)
    flushable = small & (size - x.bound < context.tiny) & ~np.asarray(spared)
    if not flushable.any():
        return x
    loss = Error.of(np.where(flushable, size, 0))
    if x.error:
        loss = Error(np.maximum(loss.bound, x.bound), np.maximum(loss.variance, x.error.variance))
    return replace(x, error=loss, verbatim=x.verbatim & ~flushable, cases=())


def _saturated(x: Estimate) -> Estimate:
    """Turn what surely overflows into infinity. What only may overflow has no bound."""
    if x.error is None or x.cases:
        return x
    if max(largest(x.value), -float(np.min(x.value, initial=0))) + largest(x.bound) < OVERFLOW:
        return x
    size = np.abs(x.value, dtype=np.float64)
    surely = np.isfinite(size) & (size - x.bound >= OVERFLOW)
    maybe = np.isfinite(size) & (size + x.bound > OVERFLOW) & ~surely
    return x.overflowed(surely).unbounded(maybe)
