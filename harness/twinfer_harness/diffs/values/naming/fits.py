"""Tries the arithmetics that may explain a disagreement.

An error of the right size is not enough, since a fault can have any size. The arithmetic must also
have left a mark: results that its format holds, or the error that its very roundings give.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.naming.fingerprints import BITS_OF_PROOF, Fingerprint
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.deviations import suits_winograd
from twinfer_harness.diffs.values.sampling.ensemble import store_format
from twinfer_harness.diffs.values.sampling.machines import holds, nearest
from twinfer_harness.diffs.values.sampling.spread import WHOLE
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import ARITHMETICS, SINGLE, Arithmetic
from twinfer_harness.verdict import Verdict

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
    trial_under: Callable[[Arithmetic], Trial],
) -> Fit | None:
    """The finest arithmetic that fits. Those `established` by other tensors need leave no mark."""
    agreeing: list[Trial] = []
    for candidate in dict.fromkeys([*established, *_candidates(piece, got, declared)]):
        if any(candidate.factors.bits < x.arithmetic.factors.bits < SINGLE.bits for x in agreeing):
            break
        trial = trial_under(candidate)
        verdict = trial.judgement().verdict
        if verdict is Verdict.DISAGREE:
            continue
        if _sums_otherwise(candidate, declared):
            is_noise = _is_like_the_samples(trial) and _is_plain_noise(trial)
            has_marks = verdict is Verdict.AGREE and is_noise
        else:
            # A quantiser's steps may be numbers of the format, in any arithmetic.
            is_telling = nearest(trial.exact, candidate.stores) != nearest(trial.exact, SINGLE)
            is_stored = holds(candidate.stores, got)
            has_marks = is_stored and _is_stored_in(piece, got[is_telling], candidate, declared)
        if has_marks or candidate in established:
            return Fit(candidate, has_marks=True)
        if verdict is Verdict.AGREE:
            agreeing.append(trial)
    rounding = [trial for trial in agreeing if not _sums_otherwise(trial.arithmetic, declared)]
    if rounding and got.dtype.kind == "f":
        # The weights of a declared TF32 leave the same mark as those of half precision.
        rivals = [] if declared.factors == SINGLE else [declared]
        rivals += [trial.arithmetic for trial in rounding]
        fingerprint = Fingerprint(rounding, known)
        match = fingerprint.likest(rivals)
        if match.arithmetic != declared and fingerprint.is_proof(match):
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
    declares_only_its_store = declared.stores == brain.stores and declared != brain
    if declares_only_its_store or _is_stored_in(piece, got, brain, declared):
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
    return distinct * (format_.bits - candidate.stores.bits) >= BITS_OF_PROOF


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
