"""Names the undeclared arithmetic that explains a disagreement.

An error of the right size is not enough, since a fault can have any size. The arithmetic must also
have left a mark: results that its format holds, or the error that its rounded weights give.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.deviations import suits_winograd
from twinfer_harness.diffs.values.sampling.ensemble import scaling_reader, store_format
from twinfer_harness.diffs.values.sampling.machines import holds, truncated
from twinfer_harness.diffs.values.sampling.replicas import Habit, replica
from twinfer_harness.diffs.values.sampling.spread import WHOLE
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import ARITHMETICS, SINGLE, TENSOR_FLOAT, Arithmetic
from twinfer_harness.verdict import Verdict

_BITS_OF_PROOF = 12
"""A mark is one that chance would leave less than once in two to the power of this."""
_LEAST_LEFT, _MOST_LEFT = 0.001, 0.98
"""The range of shares of an error that a replica may leave, and be taken to explain the rest."""
_LEAST_CONTAINED = 0.4
"""A runtime with a replica's habit has all of its errors, but for those that tipping has parted."""
_TRACKED = 9
"""After so many products, tipped roundings have parted a replica's errors from the runtime's."""
_CLEARLY_LESS = 0.96
"""A coarser arithmetic is preferred if it leaves at most this share of what a finer one leaves."""
_SIZES = (0.05, 2.0)
"""The range of honest errors, over the samples'. A runtime that fuses and blocks rounds less."""
_EVEN = 0.7
"""Scaled to the samples' size, honest errors stay below this share of the limits."""
_MOST_CHANCE = 0.1
"""Errors that are more alike than this by chance have too few degrees of freedom to show a form."""


class Fit(NamedTuple):
    arithmetic: Arithmetic
    has_marks: bool
    """If not, only the size of the error is right."""


def fitting(
    piece: Piece,
    known: Mapping[str, Array],
    got: Array,
    declared: Arithmetic,
    established: Collection[Arithmetic],
    trial_under: Callable[[Arithmetic, bool], Trial],
) -> Fit | None:
    """The finest arithmetic that fits. Those `established` by other tensors need leave no mark.

    `trial_under` is also told whether to draw all the samples, although fewer give a verdict.
    """
    agreeing: list[Trial] = []
    for candidate in dict.fromkeys([*established, *_candidates(piece, got, declared)]):
        if any(candidate.factors.bits < x.arithmetic.factors.bits < SINGLE.bits for x in agreeing):
            break
        trial = trial_under(candidate, False)
        verdict = trial.judgement().verdict
        if verdict is Verdict.DISAGREE:
            continue
        if _sums_otherwise(candidate, declared):
            is_noise = _is_like_the_samples(trial) and _is_plain_noise(trial)
            has_marks = verdict is Verdict.AGREE and is_noise
        else:
            has_marks = _is_stored_in(piece, got, candidate, declared)
        if has_marks or candidate in established:
            return Fit(candidate, has_marks=True)
        if verdict is Verdict.AGREE:
            agreeing.append(trial)
    rounding = [trial for trial in agreeing if not _sums_otherwise(trial.arithmetic, declared)]
    if rounding and got.dtype.kind == "f":
        # The weights of a declared TF32 leave the same mark as those of half precision.
        rivals = [] if declared.factors == SINGLE else [declared]
        rivals += [trial.arithmetic for trial in rounding]
        fingerprint = _Fingerprint(rounding[0], known)
        match = fingerprint.likest(rivals)
        bits = fingerprint.bits_of_proof(match) if match.arithmetic != declared else 0
        if _BITS_OF_PROOF / 2 < bits < 3 * _BITS_OF_PROOF:
            # Six samples may misjudge the degrees of freedom by a factor of two.
            longer = trial_under(rounding[0].arithmetic, True)
            bits = _Fingerprint(longer, known).bits_of_proof(match)
        if bits > _BITS_OF_PROOF:
            return Fit(match.arithmetic, has_marks=True)
    large = (trial for trial in agreeing if trial.spread.scores(trial.error)[WHOLE] > _SIZES[0])
    return next((Fit(trial.arithmetic, has_marks=False) for trial in large), None)


def _sums_otherwise(candidate: Arithmetic, declared: Arithmetic) -> bool:
    return candidate.winograd != declared.winograd or candidate.sums != declared.sums


def _candidates(piece: Piece, got: Array, declared: Arithmetic) -> Iterator[Arithmetic]:
    if not np.isfinite(got).any():
        return
    tf32, half, half_sums, brain = (
        declared.with_precision(ARITHMETICS[name])
        for name in ("tf32", "float16", "float16-sums", "bfloat16")
    )
    is_single = store_format(piece.network, piece.target, declared) == SINGLE
    if is_single and not declared.winograd and any(suits_winograd(x.op) for x in piece.nodes):
        yield replace(declared, winograd=4)
    if _is_stored_in(piece, got, brain, declared):
        yield brain
    elif _is_stored_in(piece, got, half, ARITHMETICS["float32"]) or got.dtype == np.float16:
        yield from (each for each in (half, half_sums) if each != declared)
    elif declared.stores == SINGLE:
        yield from (each for each in (tf32, half, brain) if each != declared)


def _is_stored_in(piece: Piece, got: Array, candidate: Arithmetic, declared: Arithmetic) -> bool:
    """Whether the results are all numbers of the candidate, and too many for chance."""
    format_ = store_format(piece.network, piece.target, declared)
    if format_ is None or not holds(candidate.stores, got):
        return False
    distinct = np.setdiff1d(finite_part(np.abs(got)), [0, 1]).size
    return distinct * (format_.bits - candidate.stores.bits) >= _BITS_OF_PROOF


@dataclass(frozen=True)
class _Match:
    arithmetic: Arithmetic
    habit: Habit
    result: Array
    """The replica's."""
    left: float
    """The share of the error's variance that it does not explain."""


class _Fingerprint:
    """Sets the error of a trial beside those of replicas.

    Any two errors that are large along the samples' main direction would be alike, so that
    direction is left out.
    """

    def __init__(self, trial: Trial, known: Mapping[str, Array]) -> None:
        self._trial, self._known = trial, known
        errors = [np.ravel(error / trial.spread.deviation) for error in trial.spread.errors]
        self._samples = finite_part(np.array(errors))
        self._main = np.linalg.svd(self._samples, full_matrices=False).Vh[0]
        self._error = self._aside(trial.got)

    def likest(self, candidates: Sequence[Arithmetic]) -> _Match:
        """The replica that leaves the least of the error. The finest arithmetic wins a near tie."""
        best, *others = map(self._likest_under, candidates)
        for match in others:
            if match.left < _CLEARLY_LESS * best.left:
                best = match
        return best

    def bits_of_proof(self, match: _Match) -> float:
        """With d degrees of freedom, chance leaves a share s of an error once in s^((1 − d) / 2).

        A fault and a replica may both be offsets of a few channels, and then have fewer degrees
        of freedom than the samples. That shows in how like each of them is to the samples.
        """
        if match.left > _MOST_LEFT:
            return 0.0
        ours, theirs = (
            float(np.mean([_likeness(error, sample) ** 2 for sample in self._samples]))
            for error in (self._error, self._aside(match.result))
        )
        usual = _chance(self._trial) ** 2
        freedom = 1 / max(usual, ours * theirs / usual) - 1  # The main direction took one.
        return (1 - freedom) / 2 * math.log2(match.left)

    def _likest_under(self, arithmetic: Arithmetic) -> _Match:
        def least(habits: Iterable[Habit]) -> _Match:
            return min((self._match(arithmetic, habit) for habit in habits), key=lambda x: x.left)

        by_weights = least(_ways_with_weights(self._trial.piece, arithmetic))
        by_tensors = least(_ways_with_tensors(by_weights.habit, arithmetic))
        return by_tensors if by_tensors.left < by_weights.left else by_weights

    def _match(self, arithmetic: Arithmetic, habit: Habit) -> _Match:
        result = replica(self._trial.piece, self._known, arithmetic, habit)
        mark, left = self._aside(result), 1.0
        if self._error @ mark > _LEAST_CONTAINED * (mark @ mark):
            left = max(1 - _likeness(self._error, mark) ** 2, _LEAST_LEFT)
        return _Match(arithmetic, habit, result, left)

    def _aside(self, result: Array) -> Array:
        error = finite_part(np.ravel((result - self._trial.exact) / self._trial.spread.deviation))
        return np.asarray(error - (error @ self._main) * self._main)


def _ways_with_weights(piece: Piece, arithmetic: Arithmetic) -> list[Habit]:
    habits, network = [Habit()], piece.network
    if arithmetic.factors == TENSOR_FLOAT:
        habits.append(Habit(truncated))
        if any(isinstance(x.op, ops.Filter) and x.op.groups > 1 for x in piece.nodes):
            habits += [replace(habit, rounds_depthwise=False) for habit in habits]
    readers = (scaling_reader(network, node) for node in piece.nodes)
    if any(reader and isinstance(reader.op, ops.BatchNorm) for reader in readers):
        habits += [replace(habit, folds=True) for habit in habits]
    return habits


def _ways_with_tensors(by_weights: Habit, arithmetic: Arithmetic) -> list[Habit]:
    habit = replace(by_weights, depth=_TRACKED)
    unrounded = replace(habit, rounds_inputs=False)
    if arithmetic.stores != SINGLE:
        return [habit, unrounded, replace(unrounded, stores_depthwise=False)]
    dense = [replace(each, rounds_depthwise=False) for each in (habit, unrounded)]
    return [habit, replace(habit, depth=math.inf), *dense]


def _likeness(a: Array, b: Array) -> float:
    """The cosine of the angle between two errors."""
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.vdot(a, b) / lengths) if lengths else 0.0


def _chance(trial: Trial) -> float:
    """The RMS likeness of errors that are unrelated."""
    errors = [error / trial.spread.deviation for error in trial.spread.errors]
    likenesses = [_likeness(a, b) for a, b in itertools.combinations(errors, 2)]
    return math.sqrt(max(float(np.mean(np.square(likenesses))), 1 / trial.got.size))


def _is_like_the_samples(trial: Trial) -> bool:
    """Whether the error is about as large as theirs, and as evenly spread."""
    size = trial.spread.scores(trial.error)[WHOLE]
    if not _SIZES[0] < size < _SIZES[1]:
        return False
    return bool(trial.spread.excess(trial.error / size).max() < _EVEN)


def _is_plain_noise(trial: Trial) -> bool:
    """The only mark of another way to sum: the error has no more form than the samples' have."""

    def forms(error: Array) -> list[float]:
        """Its likeness to the signal, and to itself one place on along each axis."""
        scaled = error / trial.spread.deviation
        axes = (axis for axis, extent in enumerate(error.shape) if extent > 1)
        others = [finite_part(trial.exact), *(np.roll(scaled, 1, axis) for axis in axes)]
        return [abs(_likeness(scaled, other)) for other in others]

    chance = _chance(trial)
    most = np.max([forms(error) for error in trial.spread.errors], axis=0)
    return chance < _MOST_CHANCE and bool(np.all(forms(trial.error) < most + 2 * chance))
