"""The verdict on one stored tensor."""

import math
from collections.abc import Mapping

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.comparison import (
    compare,
    overflows_half,
    tested_values,
    vagueness,
)
from twinfer_harness.diffs.values.estimate import Context, Estimate, NoBoundError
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
    return judge_estimate(piece, known, got, estimate)


def judge_estimate(
    piece: Piece, known: Mapping[str, Array], got: Array, estimate: Estimate
) -> Judgement:
    """As `judge_piece`, for a caller that has evaluated the piece."""
    found = compare(got, estimate)
    rms, limit = found.rms_ratio, RMS_LIMIT
    if rms > limit and not found.failures:
        rms, limit = _retest(piece, known, got)

    verdict = Verdict.DISAGREE
    if found.failures:
        reason = _describe_failures(piece, got, estimate, found.failures)
    elif rms > limit:
        reason = f"the errors are too large for rounding: RMS ratio {rms:.3g} > {limit:.3g}"
    else:
        reason = estimate.blindness or _doubt(piece, known, estimate, found.unbounded)
        verdict = Verdict.INCONCLUSIVE if reason else Verdict.AGREE
    return Judgement(
        piece.target,
        piece.origins,
        verdict,
        reason,
        elements=got.size,
        failures=found.failures,
        worst=found.worst,
        worst_ratio=found.worst_ratio,
        rms_ratio=rms,
        arithmetic=piece.declarations,
    )


def unjudged(piece: Piece, reason: str, elements: int) -> Judgement:
    verdict = Verdict.INCONCLUSIVE
    return Judgement(
        piece.target, piece.origins, verdict, reason, elements, arithmetic=piece.declarations
    )


def _retest(piece: Piece, known: Mapping[str, Array], got: Array) -> tuple[float, float]:
    """The RMS ratio without sums of repeated terms, and the limit for the elements left."""
    estimate = piece.evaluate(known, Context(retest=True))
    draws = min(estimate.draws, effective_count(tested_values(got, estimate)))
    return compare(got, estimate).rms_ratio, rms_limit(draws)


def _describe_failures(piece: Piece, got: Array, estimate: Estimate, failures: int) -> str:
    if piece.stored_as == np.float16 and (count := overflows_half(got, estimate)):
        return f"it overflows half precision: {count:,} of {got.size:,} elements are beyond 65,504"
    share = f"{failures:,} of {got.size:,} elements"
    if not piece.nodes:
        rounded = "" if piece.stored_as is None else ", rounded to half"
        return f"{share} differ from the tensor's first copy{rounded}"
    if estimate.error is None:
        return f"{share} differ from the exact result"
    return f"{share} are outside the bound"


def _doubt(piece: Piece, known: Mapping[str, Array], estimate: Estimate, unbounded: int) -> str:
    """Why passing the bound proves nothing, if that is so."""
    if unbounded:
        share = f"{unbounded:,} of {estimate.value.size:,} elements"
        return f"{share} have no bound: rounding decides an overflow, a NaN, a wrap or an index"
    if vagueness(estimate) <= VAGUENESS_LIMIT:
        return ""
    ratio = vagueness(piece.evaluate(known, Context(tiny=0)))
    if ratio <= VAGUENESS_LIMIT:
        return ""
    if not math.isfinite(ratio):
        return "the exact result is all zero, but its bound is not"
    return f"the bound is {ratio:.2g} times the signal, too wide to tell rounding from a fault"
