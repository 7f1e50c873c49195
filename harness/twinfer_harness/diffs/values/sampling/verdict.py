"""The verdict of samples on one tensor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.approximation import ABSOLUTE_ERROR
from twinfer_harness.diffs.values.bounds.cases import distance
from twinfer_harness.diffs.values.diagnosis.axes import axes_of
from twinfer_harness.diffs.values.estimate import Error, Estimate
from twinfer_harness.diffs.values.float32 import TINY, finite_part
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling import decisions
from twinfer_harness.diffs.values.sampling.deviations import ROUNDING_RMS
from twinfer_harness.diffs.values.sampling.ensemble import Sampler, selects, store_format
from twinfer_harness.diffs.values.sampling.half_sums import orders
from twinfer_harness.diffs.values.sampling.machines import overflowed, truncated
from twinfer_harness.diffs.values.sampling.replicas import Habit, replica
from twinfer_harness.diffs.values.sampling.spread import ELEMENT, SLICE, WHOLE, Spread
from twinfer_harness.results.arithmetic import FORMATS, HALF, SINGLE, TENSOR_FLOAT, Arithmetic
from twinfer_harness.results.judgement import Element, Judgement, Sampled
from twinfer_harness.verdict import Verdict

_INDEX_BYTES = 4
"""Integers so wide that follow a ranking are places. Narrower ones may be quantised values."""
MOST_BATCHES = 4
_CLEARLY_INSIDE, _CLEARLY_OUTSIDE = 0.6, 8.0
"""Between these shares of its limit, an error is judged again with more samples."""
_LARGEST_UNSEEN = 0.5
"""If a fault of this share of the signal could pass, passing means nothing."""
_MOST_IN_DOUBT = 1 / 4
"""Booleans agree even then, if no larger share is in doubt and all the others are right."""
_NEGLIGIBLE = 1 / 32
"""So does a result this near to the exact one, and any other is inconclusive."""


@dataclass(frozen=True)
class Trial:
    """A dumped tensor beside the samples of its piece."""

    piece: Piece
    arithmetic: Arithmetic
    got: Array
    exact: Array
    spread: Spread
    wild: Array
    """Where rounding decides whether the result is finite. These elements are not judged."""
    blindness: str
    centre: Array | None = None
    """The result of a habit that leans one way, if only that explains `got`."""

    @cached_property
    def strays(self) -> Array:
        """Where one of `got` and the exact result is NaN or infinite, and the other differs."""
        if self.got.dtype not in FORMATS:
            return np.zeros(self.got.shape, bool)
        expected = overflowed(self.exact, FORMATS[self.got.dtype])
        is_finite = np.isfinite(self.got) & np.isfinite(self.exact)
        return np.asarray(~is_finite & ~self.wild & (distance(self.got, expected) != 0))

    @cached_property
    def error(self) -> Array:
        centre = self.exact if self.centre is None else self.centre
        return np.where(self.wild, 0, _error(self.piece, self.got, centre))

    @cached_property
    def excess(self) -> float:
        """The largest share of its limit that any score reaches."""
        return math.inf if self.strays.any() else float(self.spread.excess(self.error).max())

    @cached_property
    def estimate(self) -> Estimate:
        """What the samples allow of each element."""
        bound = np.where(self.wild, np.inf, self.spread.limits[ELEMENT] * self.spread.deviation)
        return Estimate(self.exact, Error(bound, self.spread.variance))

    @cached_property
    def sizes(self) -> Sampled:
        signal = _signal(self.piece, self.exact)
        drift, expected = (
            float(np.sqrt(total / signal)) if total else 0.0
            for total in (np.square(self.error).sum(), self.spread.variance.sum())
        )
        drift = math.inf if self.strays.any() else drift
        smallest_fault = float(self.spread.limits[WHOLE]) * expected
        if smallest_fault > _LARGEST_UNSEEN and drift < _NEGLIGIBLE:
            smallest_fault = _NEGLIGIBLE
        return Sampled(len(self.spread.errors), drift, expected, smallest_fault)

    def judgement(self) -> Judgement:
        ratios = np.where(self.error != 0, np.abs(self.error) / self.estimate.bound, 0)
        ratios = np.where(self.strays, np.inf, ratios)
        verdict, reason = Verdict.DISAGREE, self._fault()
        if not reason:
            reason = self._doubt()
            verdict = Verdict.INCONCLUSIVE if reason else Verdict.AGREE
        return Judgement(
            self.piece.target,
            self.piece.origins,
            verdict,
            reason,
            elements=self.got.size,
            failures=int(np.count_nonzero(ratios > 1)),
            worst=self._element(int(ratios.argmax())) if ratios.any() else None,
            worst_ratio=self.excess,
            rms_ratio=float(self.spread.scores(self.error)[WHOLE]),
            sampled=self.sizes,
        )

    def _element(self, position: int) -> Element:
        index = tuple(map(int, np.unravel_index(position, self.got.shape)))
        bound = float(self.estimate.bound[index])
        return Element(index, self.got[index].item(), self.exact[index].item(), bound)

    def _fault(self) -> str:
        if count := np.count_nonzero(self.strays):
            return f"{count:,} of {self.got.size:,} elements differ by a NaN or an infinity"
        if self.excess <= 1:
            return ""
        scores, excess = self.spread.scores(self.error), self.spread.excess(self.error)
        if not np.isfinite(scores[WHOLE]):
            share = f"{np.count_nonzero(self.error):,} of {self.got.size:,} elements"
            return f"{share} differ, although no {self.arithmetic.name} rounding changes them"
        which, where = WHOLE, "the error"
        if excess[WHOLE] <= 1 < excess[SLICE]:
            axis, index = self.spread.worst_slice(self.error)
            place = axes_of(self.piece.network, self.piece.target)[axis].between(index, index)
            which, where = SLICE, f"the error in {'' if place[0].isalpha() else 'position '}{place}"
        elif excess[WHOLE] <= 1:
            which, where = int(excess.argmax()), "the error of some elements"
        times = f"{scores[which]:,.0f}" if scores[which] >= 10 else f"{scores[which]:.1f}"
        return f"{where} is {times} times what {self.arithmetic.name} rounding gives"

    def _doubt(self) -> str:
        """Why passing proves nothing, if that is so."""
        if self.blindness:
            return self.blindness
        if count := np.count_nonzero(self.wild):
            return f"rounding decides whether {count:,} of {self.got.size:,} elements are finite"
        if self.sizes.smallest_fault <= _LARGEST_UNSEEN:
            return ""
        if self.got.dtype == bool:
            in_doubt = self.spread.variance > 0
            if in_doubt.mean() <= _MOST_IN_DOUBT and not self.error[~in_doubt].any():
                return ""
        return (
            f"{self.arithmetic.name} rounding alone moves the result by "
            f"{self.sizes.expected:.2g} times its size, too much to tell it from a fault"
        )


def can_sample(piece: Piece) -> bool:
    """Whether all its roundings are known. Those within a loop are not."""
    if any(isinstance(node.op, ops.Recur) for node in piece.nodes):
        return False
    names = [piece.target, *(node.output for node in piece.nodes)]
    types = (piece.network.types[name].dtype for name in names)
    return all(dtype in FORMATS or dtype.kind in "iub" for dtype in types)


def sample(sampler: Sampler, piece: Piece, got: Array) -> Trial:
    """Draws samples until the verdict is clear. They are the same ones every time."""
    arithmetic = sampler.arithmetic
    may_tip = any(decisions.decides(piece.network, node) for node in piece.nodes)
    has_steps = arithmetic.any_rounding and any(
        decisions.requantizes(piece, x) for x in piece.nodes
    )
    errors: list[Array] = []
    wild = np.zeros(got.shape, bool)
    for batch in range(MOST_BATCHES):
        drawn = sampler.draw(piece, batch)
        has_steps = has_steps or drawn.has_tipped
        exact = drawn.exact.astype(np.float64) if got.dtype in FORMATS else drawn.exact
        for x in (held.value for held in drawn.held):
            errors.append(_error(piece, x, exact).astype(np.float32))
            wild = wild | (np.isfinite(x) != np.isfinite(exact))
        # Under another rule, an integer may be off by one although no sample is.
        least_typical = float(
            arithmetic.any_rounding and got.dtype.kind in "iu" and not _is_label(piece)
        )
        least_variance = _least_variance(piece, arithmetic, exact)
        spread = Spread([*errors], exact, least_variance, has_steps, least_typical)
        trial = Trial(piece, arithmetic, got, exact, spread, wild, drawn.blindness)
        is_outside = trial.excess > _CLEARLY_OUTSIDE and not (has_steps or may_tip)
        is_inside = trial.excess < _CLEARLY_INSIDE and trial.sizes.smallest_fault <= _LARGEST_UNSEEN
        if is_inside or is_outside:
            break
    if trial.excess <= 1 or got.dtype not in FORMATS:
        return trial
    for habit in _biasing_habits(piece, arithmetic):
        centre = replica(piece, sampler.known, arithmetic, habit)
        biased = replace(trial, centre=np.where(np.isfinite(centre), centre, trial.exact))
        if biased.excess <= 1:
            return biased
    return trial


def _biasing_habits(piece: Piece, arithmetic: Arithmetic) -> Iterator[Habit]:
    """The honest ways to round whose errors lean one way, so that they do not average out."""
    if arithmetic.factors == TENSOR_FLOAT:
        yield Habit(truncated, depth=math.inf)
    has_bias = any(isinstance(node.op, ops.Filter) and node.inputs[2:] for node in piece.nodes)
    if has_bias and arithmetic.stores != SINGLE:
        yield Habit(splits_bias=True)
    if arithmetic.sums == HALF:
        yield from (Habit(half_sums=order) for order in orders(piece.nodes))


def _last_computation(piece: Piece) -> ops.Op | None:
    computing = (node.op for node in reversed(piece.nodes) if not selects(piece.network, node))
    return next((op for op in computing if not isinstance(op, ops.Cast)), None)


def _is_label(piece: Piece) -> bool:
    """Whether the target's values are right or wrong, with no distance between them."""
    dtype = piece.network.types[piece.target].dtype
    if dtype.kind not in "iu":
        return dtype.kind == "b"
    if dtype.itemsize >= _INDEX_BYTES:
        return any(isinstance(node.op, decisions.RANKS) for node in piece.nodes)
    return isinstance(_last_computation(piece), decisions.RANKS)


def _error(piece: Piece, x: Array, exact: Array) -> Array:
    if _is_label(piece):
        return np.asarray(x != exact, np.float64)
    return finite_part(np.asarray(np.subtract(x, exact, dtype=np.float64)))


def _signal(piece: Piece, exact: Array) -> np.float64:
    """The sum of squares that errors are measured against."""
    if _is_label(piece):
        return np.float64(exact.size)
    quantization = piece.network.types[piece.target].quantization
    zero = quantization.zero_points[0] if quantization else 0
    return np.float64(np.square(finite_part(np.asarray(exact.astype(np.float64) - zero))).sum())


def _least_variance(piece: Piece, arithmetic: Arithmetic, exact: Array) -> Array:
    """The last rounding, underflow, and the absolute error of a final softmax."""
    format_ = store_format(piece.network, piece.target, arithmetic)
    if format_ is None:
        return np.zeros(exact.shape)
    size = finite_part(np.abs(exact))
    least = ROUNDING_RMS * format_.unit * size + max(format_.floor, TINY)
    if arithmetic.approximates and size.size and isinstance(_last_computation(piece), ops.Softmax):
        least = least + ABSOLUTE_ERROR / 8 * size.mean()
    return np.asarray(np.square(least))
