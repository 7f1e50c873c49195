"""A stored array, element by element against an estimate."""

import math
from dataclasses import dataclass, replace

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.batches import SLICE_ELEMENTS, spans_of
from twinfer_harness.diffs.values.bounds.cases import distance
from twinfer_harness.diffs.values.estimate import Estimate
from twinfer_harness.diffs.values.float32 import OVERFLOW, U, largest
from twinfer_harness.results.arithmetic import HALF
from twinfer_harness.results.judgement import Element
from twinfer_harness.system.host import on_all_cores

_REFERENCE_SLACK = 1 + U
"""Covers the roundings of float64 itself, in the exact value and in the bound."""


@dataclass(frozen=True)
class Comparison:
    failures: int = 0
    unbounded: int = 0
    """The elements that may be anything, and so were not judged."""
    worst: Element | None = None
    worst_ratio: float = 0.0
    worst_error: float = 0.0
    tested: int = 0
    """The elements that take part in the RMS test."""
    squares: float = 0.0
    """The sum of their squared errors, each over its variance."""

    @property
    def rms_ratio(self) -> float:
        return math.sqrt(self.squares / max(self.tested, 1))


def compare(got: Array, estimate: Estimate) -> Comparison:
    if got.size <= SLICE_ELEMENTS:
        return _compared(got, estimate)
    spans = spans_of(got.shape, SLICE_ELEMENTS)
    parts = on_all_cores(lambda span: _compared(got[span], estimate.part(span)), spans)
    span, found = max(zip(spans, parts), key=lambda pair: _rank(pair[1]))
    if worst := found.worst:
        worst = replace(worst, index=(span.start + worst.index[0], *worst.index[1:]))
    return replace(
        found,
        failures=sum(part.failures for part in parts),
        unbounded=sum(part.unbounded for part in parts),
        worst=worst,
        tested=sum(part.tested for part in parts),
        squares=sum(part.squares for part in parts),
    )


def _rank(part: Comparison) -> tuple[bool, float, bool, float]:
    """Orders the parts as `_compared` does their elements."""
    ratio = part.worst_ratio
    return bool(part.worst), part.worst_error if math.isinf(ratio) else 0, math.isnan(ratio), ratio


def _compared(got: Array, estimate: Estimate) -> Comparison:
    if got.dtype.kind != "f" and estimate.error is None and np.array_equal(got, estimate.value):
        return Comparison()
    error, unbounded = _errors(got, estimate)
    tested, squares = _squares(error, got, estimate)
    if not error.any():
        return Comparison(unbounded=unbounded, tested=tested)
    ratio = _ratios(error, got, estimate)
    # Where no error is allowed, every ratio is infinite, and the largest error is the worst.
    ranks = np.where(np.isinf(ratio), error, -1) if np.isinf(ratio).any() else ratio
    index = np.unravel_index(ranks.argmax(), ratio.shape)
    worst = Element(
        tuple(map(int, index)),
        got[index].item(),
        estimate.value[index].item(),
        float(np.broadcast_to(estimate.bound, got.shape)[index]),
    )
    failures = int(np.count_nonzero(outside(ratio)))
    sizes = float(ratio[index]), float(error[index])
    return Comparison(failures, unbounded, worst, *sizes, tested, squares)


def error_ratios(got: Array, estimate: Estimate) -> Array:
    """|error| / bound for each element."""
    return _ratios(_errors(got, estimate)[0], got, estimate)


def outside(ratios: Array) -> Array:
    """Which elements fail."""
    return np.asarray(ratios > _REFERENCE_SLACK)


def tested_values(got: Array, estimate: Estimate) -> Array:
    """The exact values of the elements that take part in the RMS test."""
    return np.asarray(estimate.value[_tested(got, estimate)])


def overflows_half(got: Array, estimate: Estimate) -> int:
    """How many elements fail a half store because their finite value is too large for it."""
    size = np.abs(estimate.value, dtype=np.float64)
    too_large = (size < OVERFLOW) & (size + estimate.bound >= HALF.overflow)
    error, _ = _errors(got, estimate)
    return int(np.count_nonzero(too_large & (error > estimate.bound)))


def vagueness(estimate: Estimate) -> float:
    """RMS(bound) / RMS(signal), over the elements within float32's range.

    Where the cases are listed, it is at most the share of elements in doubt.
    """
    if estimate.error is None:
        return 0.0
    signal = np.square(estimate.value, dtype=np.float64)
    spread = np.broadcast_to(np.square(estimate.bound), signal.shape)
    inside = True if largest(signal) < OVERFLOW**2 else signal < OVERFLOW**2
    total = np.sum(spread, where=inside)
    ratio = float(np.sqrt(total / np.sum(signal, where=inside))) if total else 0.0
    return float(np.fmin(ratio, np.mean(spread != 0))) if estimate.cases else ratio


def _errors(got: Array, estimate: Estimate) -> tuple[Array, int]:
    """|error|, infinite for a mismatch that has no size, and the count of unbounded elements."""
    expected, bound = estimate.value, estimate.bound
    error = np.abs(np.subtract(got, expected, dtype=np.float64))
    if got.dtype.kind != "f" or not math.isfinite(largest(error)):
        error = distance(got, expected)
        if got.dtype == np.float32:
            may_overflow = np.isinf(got) & (np.sign(got) * expected + bound > OVERFLOW)
            error = np.where(may_overflow, 0, error)
    if got.dtype.kind == "f" and estimate.verbatim is not False:
        flipped = estimate.verbatim & (got == 0) & (np.signbit(got) != np.signbit(expected))
        error = np.where(flipped & (expected == 0), np.inf, error)
    if estimate.cases or math.isfinite(largest(bound)):
        return np.asarray(error), 0
    unbounded = np.broadcast_to(~np.isfinite(bound), got.shape)
    return np.where(unbounded, 0, error), int(np.count_nonzero(unbounded))


def _ratios(error: Array, got: Array, estimate: Estimate) -> Array:
    ratio = np.divide(error, estimate.bound, out=np.zeros_like(error), where=error > 0)
    if estimate.cases:
        listed = (distance(np.stack(estimate.cases), got) == 0).any(axis=0)
        ratio = np.where(listed, np.fmin(ratio, 1), np.where(ratio > 2, ratio, np.inf))
    return np.asarray(ratio)


def _tested(got: Array, estimate: Estimate) -> Array:
    has_variance = (estimate.variance > 0) & (estimate.variance < np.inf)
    return np.asarray(has_variance & np.isfinite(got) & np.isfinite(estimate.value))


def _squares(error: Array, got: Array, estimate: Estimate) -> tuple[int, float]:
    if estimate.error is None:
        return 0, 0.0
    tested = _tested(got, estimate)
    squares = np.where(tested, np.square(error) / estimate.error.variance, 0)
    return int(np.count_nonzero(tested)), float(squares.sum())
