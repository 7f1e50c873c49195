"""Names the undeclared arithmetic that explains a disagreement.

An error of the right size is not enough, since a fault can have any size. The arithmetic must also
have left a mark: results that its format holds, or the error that its rounded weights give.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.deviations import suits_winograd
from twinfer_harness.diffs.values.sampling.ensemble import scaling_reader, store_format
from twinfer_harness.diffs.values.sampling.machines import BATCH, holds, nearest, truncated
from twinfer_harness.diffs.values.sampling.replicas import replica
from twinfer_harness.diffs.values.sampling.spread import WHOLE
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import ARITHMETICS, SINGLE, TENSOR_FLOAT, Arithmetic
from twinfer_harness.verdict import Verdict

_BITS_OF_PROOF = 12
"""So many low bits of distinct results are not all zero by chance."""
_LEAST_LIKENESS = 0.15
_SIGNIFICANCE = 4.0
"""A likeness must be so many times that which unrelated errors have by chance."""
_NEARLY_EQUAL = 0.3
"""An error that a replica gives but for this share needs no more proof."""
_LEAST_SHARE = 0.25
"""An error that contains a replica's cannot be much smaller than that."""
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
    by_size = None
    for candidate in dict.fromkeys([*established, *_candidates(piece, got, declared)]):
        trial = trial_under(candidate)
        if trial.judgement().verdict is not Verdict.AGREE:
            continue
        if candidate.winograd != declared.winograd or candidate.sums != declared.sums:
            has_marks = _is_like_the_samples(trial) and _is_plain_noise(trial)
        else:
            is_likely = trial.centre is not None or _is_like_the_samples(trial)
            has_marks = _is_stored_in(piece, got, candidate, declared) or (
                is_likely and _has_fingerprint(trial, known)
            )
        if has_marks or candidate in established:
            return Fit(candidate, has_marks=True)
        if trial.spread.scores(trial.error)[WHOLE] > _SIZES[0]:
            by_size = by_size or Fit(candidate, has_marks=False)
    return by_size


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


def _has_fingerprint(trial: Trial, known: Mapping[str, Array]) -> bool:
    piece, arithmetic, scale = trial.piece, trial.arithmetic, trial.spread.deviation
    if trial.got.dtype.kind != "f":
        return False
    readers = (scaling_reader(piece.network, node) for node in piece.nodes)
    may_fold = any(reader and isinstance(reader.op, ops.BatchNorm) for reader in readers)
    error, chance = finite_part(np.asarray((trial.got - trial.exact) / scale)), _chance(trial)
    for factor in [nearest, truncated] if arithmetic.factors == TENSOR_FLOAT else [nearest]:
        for folds in [True, False] if may_fold else [False]:
            copy = replica(piece, known, arithmetic, factor, folds)
            mark = finite_part(np.asarray((copy - trial.exact) / scale))
            if np.linalg.norm(error - mark) < _NEARLY_EQUAL * np.linalg.norm(error):
                return True
            if np.linalg.norm(error) < _LEAST_SHARE * np.linalg.norm(mark):
                continue
            if _likeness(error, mark) > max(_LEAST_LIKENESS, _SIGNIFICANCE * chance):
                return True
    return False


def _likeness(a: Array, b: Array) -> float:
    """The cosine of the angle between two errors."""
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.vdot(a, b) / lengths) if lengths else 0.0


def _chance(trial: Trial) -> float:
    """The RMS likeness of errors that are unrelated."""
    errors = [error / trial.spread.deviation for error in trial.spread.errors[:BATCH]]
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

    chance, most = _chance(trial), np.max([forms(error) for error in trial.spread.errors], axis=0)
    return chance < _MOST_CHANCE and bool(np.all(forms(trial.error) < most + 2 * chance))
