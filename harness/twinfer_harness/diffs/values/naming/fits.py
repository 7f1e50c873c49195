"""Tries the arithmetics that may explain a disagreement.

An error of the right size is not enough, since a fault can have any size. The arithmetic must also
have left a mark: results that its format holds, or the error that its very roundings give.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.naming.fingerprints import Fingerprint
from twinfer_harness.diffs.values.naming.stores import stored_format
from twinfer_harness.diffs.values.naming.tiles import has_tiles
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.deviations import is_tanh, suits_winograd
from twinfer_harness.diffs.values.sampling.ensemble import store_format
from twinfer_harness.diffs.values.sampling.machines import holds
from twinfer_harness.diffs.values.sampling.spread import WHOLE
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import (
    ARITHMETICS,
    BRAIN_FLOAT,
    HALF,
    SINGLE,
    Arithmetic,
    Format,
)
from twinfer_harness.verdict import Verdict

_FAINT = 0.05
"""An error below this share of an arithmetic's own is not put down to it."""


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
    stored = stored_format(piece, known, got, declared)
    candidates = [*established, *_candidates(piece, got, declared, stored)]
    for candidate in dict.fromkeys(each for each in candidates if each != declared):
        if any(candidate.factors.bits < x.arithmetic.factors.bits < SINGLE.bits for x in agreeing):
            break
        trial = trial_under(candidate)
        verdict = trial.judgement().verdict
        if verdict is Verdict.DISAGREE:
            continue
        if candidate.winograd != declared.winograd:
            has_marks = verdict is Verdict.AGREE and has_tiles(trial)
        elif candidate.sums != declared.sums:
            has_marks = verdict is Verdict.AGREE and Fingerprint([trial], known).has_half_sums()
        else:
            has_marks = candidate.stores == stored
        if has_marks or candidate in established:
            return Fit(candidate, has_marks=True)
        if verdict is Verdict.AGREE:
            agreeing.append(trial)
    rounding = [trial for trial in agreeing if _only_rounds(trial.arithmetic, declared)]
    if rounding and got.dtype.kind == "f":
        # The weights of a declared TF32 leave the same mark as those of half precision.
        rivals = [] if declared.factors == SINGLE else [declared]
        rivals += [trial.arithmetic for trial in rounding]
        marked = Fingerprint(rounding, known).marked(rivals)
        if marked and marked != declared:
            return Fit(marked, has_marks=True)
    large = (trial for trial in agreeing if trial.spread.scores(trial.error)[WHOLE] > _FAINT)
    return next((Fit(trial.arithmetic, has_marks=False) for trial in large), None)


def _only_rounds(candidate: Arithmetic, declared: Arithmetic) -> bool:
    """Whether it differs in its factors and stores alone, which a replica can round."""
    return replace(candidate, factors=declared.factors, stores=declared.stores) == declared


def _candidates(
    piece: Piece, got: Array, declared: Arithmetic, stored: Format | None
) -> Iterator[Arithmetic]:
    if not np.isfinite(got).any():
        return
    tf32, half, half_sums, brain = (
        declared.with_precision(ARITHMETICS[name])
        for name in ("tf32", "float16", "float16-sums", "bfloat16")
    )
    own = store_format(piece.network, piece.target, declared)
    may_tile = not declared.winograd and any(suits_winograd(node.op) for node in piece.nodes)
    if may_tile and own == SINGLE and not stored:
        yield replace(declared, winograd=4)
    if declared.factors == own == SINGLE and any(is_tanh(node.op) for node in piece.nodes):
        yield replace(declared, fast_tanh=True)
    declares_only_its_store = declared.stores == brain.stores and declared != brain
    if declares_only_its_store or stored == BRAIN_FLOAT:
        yield brain
    elif stored == HALF or (own == HALF and holds(HALF, got)):
        yield from (half, half_sums)
        if may_tile:
            yield replace(half, winograd=4)
    elif declared.stores == SINGLE:
        yield from (tf32, half, brain)
    elif declared.stores == HALF:
        yield from (half_sums, brain)
