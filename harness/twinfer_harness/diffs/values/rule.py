"""The verdict on one stored tensor."""

import math
from collections.abc import Mapping

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.comparison import (
    Comparison,
    compare,
    overflows_half,
    tested_values,
    vagueness,
)
from twinfer_harness.diffs.values.estimate import Context, NoBoundError
from twinfer_harness.diffs.values.independence import RMS_LIMIT, effective_count, rms_limit
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

VAGUENESS_LIMIT = 0.25
"""The largest RMS(bound) / RMS(signal) at which passing the bound still means something."""


@np.errstate(all="ignore")
def judge_piece(piece: Piece, known: Mapping[str, Array], got: Array) -> Judgement:
    """Judge `got`, in the model's layout, as the piece's target."""
    try:
        estimate = piece.evaluate(known, Context())
    except NoBoundError as error:
        return unjudged(piece, str(error), got.size)
    found = compare(got, estimate)
    rms, limit = found.rms_ratio, RMS_LIMIT
    if rms > limit and not found.failures:
        rms, limit = _retest(piece, known, got)

    verdict, reason = Verdict.AGREE, ""
    if found.failures and piece.stored_in_half and (count := overflows_half(got, estimate)):
        verdict = Verdict.DISAGREE
        reason = (
            f"it overflows half precision: {count:,} of {got.size:,} elements are beyond 65,504"
        )
    elif found.failures:
        verdict = Verdict.DISAGREE
        reason = _describe_failures(piece, found, got.size, exact=estimate.error is None)
    elif rms > limit:
        verdict = Verdict.DISAGREE
        reason = f"the errors are too large for rounding: RMS ratio {rms:.3g} > {limit:.3g}"
    elif estimate.blindness:
        verdict, reason = Verdict.INCONCLUSIVE, estimate.blindness
    elif found.unbounded:
        verdict = Verdict.INCONCLUSIVE
        reason = (
            f"{found.unbounded:,} of {got.size:,} elements have no bound: "
            "rounding decides an overflow, a NaN, a wrap or an index"
        )
    elif not vagueness(estimate) <= VAGUENESS_LIMIT:
        share = vagueness(piece.evaluate(known, Context(tiny=0)))
        if not share <= VAGUENESS_LIMIT:
            verdict, reason = Verdict.INCONCLUSIVE, _describe_vagueness(share)
    return Judgement(
        piece.target,
        piece.origins,
        verdict,
        reason,
        got.size,
        found.failures,
        found.worst,
        found.worst_ratio,
        rms,
        piece.arithmetic,
    )


def unjudged(piece: Piece, reason: str, elements: int) -> Judgement:
    verdict = Verdict.INCONCLUSIVE
    return Judgement(
        piece.target, piece.origins, verdict, reason, elements, arithmetic=piece.arithmetic
    )


def _retest(piece: Piece, known: Mapping[str, Array], got: Array) -> tuple[float, float]:
    """The RMS ratio without sums of repeated terms, and the limit for the elements left."""
    estimate = piece.evaluate(known, Context(retest=True))
    draws = min(estimate.draws, effective_count(tested_values(got, estimate)))
    return compare(got, estimate).rms_ratio, rms_limit(draws)


def _describe_failures(piece: Piece, found: Comparison, elements: int, exact: bool) -> str:
    share = f"{found.failures:,} of {elements:,} elements"
    if not piece.nodes:
        rounded = ", rounded to half" if piece.stored_in_half else ""
        return f"{share} differ from the tensor's first copy{rounded}"
    return f"{share} differ from the exact result" if exact else f"{share} are outside the bound"


def _describe_vagueness(share: float) -> str:
    if not math.isfinite(share):
        return "the exact result is all zero, but its bound is not"
    return f"the bound is {share:.2g} times the signal, too wide to tell rounding from a fault"
