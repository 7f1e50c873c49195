"""Judges a piece under its arithmetic: by its bound, by samples, or by both."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.approximation import ABSOLUTE_ERROR, APPROXIMATED
from twinfer_harness.diffs.values.byte_factors import byte_block
from twinfer_harness.diffs.values.estimate import Context, Estimate, NoBoundError
from twinfer_harness.diffs.values.evidence import NO_EVIDENCE
from twinfer_harness.diffs.values.float32 import SMALL, finite_part, peak
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.roundings import is_rarely_off_by_one, rounding_nodes, rule_behind
from twinfer_harness.diffs.values.rule import judge_estimate, judge_piece, unjudged
from twinfer_harness.diffs.values.sampling.deviations import is_tanh, suits_winograd, terms_of
from twinfer_harness.diffs.values.sampling.ensemble import Sampler
from twinfer_harness.diffs.values.sampling.verdict import can_sample, sample
from twinfer_harness.results.arithmetic import FORMATS, HALF, SINGLE, coarsest
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_DEEPEST_BOUND = 4
"""After more float sums in a row than this, a bound is not worth working out."""
_COARSE = HALF.unit / 4
"""An error that is a larger share of the signal could be that of half precision."""
_LONG_SUM = 2048
"""The bound of a sum with fewer terms is too narrow to hide half precision."""
_SATURATED = (
    "the result is so small that rounding, or the absolute error of an approximated function, "
    "could hide a fault; try inputs that do not saturate it"
)


def attempt(piece: Piece, sampler: Sampler, got: Array) -> tuple[Judgement, Estimate | None]:
    """The judgement and, if samples gave it, what they allow."""
    bounded = None
    if not can_sample(piece) or _has_use_for_bounds(piece):
        bounded, is_sharp = _by_bounds(piece, sampler.known, got)
        if is_sharp or not can_sample(piece):
            return bounded, None
    is_saturated = _is_saturated(piece, got)
    if is_saturated:
        accurate = Sampler(sampler.known, replace(sampler.arithmetic, approximates=False))
        judgement = sample(accurate, piece, got).judgement()
        if judgement.verdict is Verdict.AGREE:
            return judgement, None
    trial = sample(sampler, piece, got)
    judgement = trial.judgement()
    if (
        is_saturated
        and judgement.verdict is not Verdict.DISAGREE
        and trial.sizes.expected > _COARSE
    ):
        judgement = replace(judgement, verdict=Verdict.INCONCLUSIVE, reason=_SATURATED)
    judgement = replace(judgement, arithmetic=piece.declarations)
    if bounded and bounded.verdict is Verdict.AGREE and judgement.verdict is not Verdict.DISAGREE:
        return bounded, None
    return judgement, trial.estimate


def _is_saturated(piece: Piece, got: Array) -> bool:
    """Whether a function's absolute error may swamp the result. It then must need none to agree."""
    if not (piece.arithmetic.approximates and got.dtype in FORMATS and got.size):
        return False
    functions = (node.op.function for node in piece.nodes if isinstance(node.op, ops.Elementwise))
    size = np.linalg.norm(got.astype(np.float64)) / math.sqrt(got.size)
    return bool(size < ABSOLUTE_ERROR / 2) and not APPROXIMATED.isdisjoint(functions)


def _has_use_for_bounds(piece: Piece) -> bool:
    """Bounds hold for the model's own types, and for the sums that a step declares."""
    arithmetic, types = piece.arithmetic, piece.network.types
    names = [*piece.sources, *(node.output for node in piece.nodes)]
    for own in {FORMATS.get(types[name].dtype) for name in names}:
        if own and (coarsest(own, arithmetic.stores) != own or arithmetic.sums != SINGLE):
            return False
    for node in piece.nodes:
        if arithmetic.fast_tanh and is_tanh(node.op):
            return False
        own = FORMATS.get(types[node.output].dtype)
        if own and isinstance(node.op, ops.Filter | ops.MatMul):
            if own.bits > arithmetic.factors.bits:
                return False
            if arithmetic.winograd and suits_winograd(node.op):
                return False
    return not arithmetic.fuses or _float_sums(piece) <= _DEEPEST_BOUND


def _by_bounds(piece: Piece, known: Mapping[str, Array], got: Array) -> tuple[Judgement, bool]:
    """The judgement, and whether samples have nothing to add to it."""
    arithmetic = piece.arithmetic
    try:
        estimate = piece.evaluate(known, Context())
    except NoBoundError as error:
        return unjudged(piece, str(error), got.size), not arithmetic.fuses
    judgement = judge_estimate(piece, known, got, estimate)
    if not arithmetic.fuses and judgement.verdict is not Verdict.DISAGREE:
        return judgement, not _is_too_long_to_bound(piece, judgement, estimate, got)
    if judgement.verdict is Verdict.AGREE:
        return judgement, _float_sums(piece) <= 1 and not _could_hide_half(estimate, got)
    if judgement.verdict is Verdict.DISAGREE and arithmetic.may_clamp:
        clamped = judge_piece(replace(piece, clamps=True), known, got)
        judgement = judgement if clamped.verdict is Verdict.DISAGREE else clamped
    if judgement.verdict is Verdict.DISAGREE and arithmetic.any_rounding:
        judgement = _under_any_rounding(judgement, piece, known, got)
    if judgement.verdict is Verdict.DISAGREE and _may_mix_byte_factors(piece):
        return judgement, False
    is_open = judgement.verdict is Verdict.INCONCLUSIVE and NO_EVIDENCE not in judgement.reason
    return judgement, not is_open


def _may_mix_byte_factors(piece: Piece) -> bool:
    """The bound has all the products round their factors, where a runtime may have only some."""
    products = sum(bool(byte_block(node.op)) for node in piece.nodes)
    return piece.arithmetic.byte_factors and piece.arithmetic.fuses and products > 1


def _is_too_long_to_bound(
    piece: Piece, judgement: Judgement, estimate: Estimate, got: Array
) -> bool:
    """Whether a step's long sum has a bound that says nothing, or an error as large as half's.

    A device may flush subnormals and overflow a partial sum, which only the bounds allow for.
    """
    types = piece.network.types
    products = (node for node in piece.nodes if isinstance(node.op, ops.Filter | ops.MatMul))
    if all(terms_of(x.op, types[x.inputs[1]].shape) < _LONG_SUM for x in products):
        return False
    if got.dtype not in FORMATS or piece.winograd or not np.isfinite(estimate.bound).all():
        return False
    signal = estimate.value.astype(np.float64)
    if not (np.isfinite(signal).all() and peak(signal) > math.sqrt(SMALL)):
        return False
    if judgement.verdict is Verdict.INCONCLUSIVE:
        return True
    is_single = got.dtype == np.float32 and piece.coarsest == piece.arithmetic
    return is_single and bool(np.linalg.norm(got - signal) > _COARSE * np.linalg.norm(signal))


def _under_any_rounding(
    strict: Judgement, piece: Piece, known: Mapping[str, Array], got: Array
) -> Judgement:
    rule, count = rule_behind(piece, known, got), len(rounding_nodes(piece))
    if not rule and count == 1 and is_rarely_off_by_one(piece, known, got):
        rule = "rarely off by one"
    if rule:
        return Judgement(
            strict.tensor, strict.nodes, Verdict.AGREE, elements=got.size, arithmetic=(rule,)
        )
    if count > 1:
        reason = f"{strict.reason}, but {count} nodes round, and each may magnify the last"
        return unjudged(piece, reason, got.size)
    return strict


def _float_sums(piece: Piece) -> int:
    """The most convolutions and matrix products of floats that follow each other."""
    depths: dict[str, int] = {}
    for node in piece.nodes:
        is_float = piece.network.types[node.output].dtype in FORMATS
        is_sum = is_float and isinstance(node.op, ops.Filter | ops.MatMul)
        depths[node.output] = int(is_sum) + max(depths.get(name, 0) for name in node.inputs)
    return depths.get(piece.target, 0)


def _could_hide_half(estimate: Estimate, got: Array) -> bool:
    if got.dtype != np.float32 or estimate.error is None or estimate.cases:
        return False
    variance = np.broadcast_to(finite_part(estimate.variance), got.shape)
    signal = np.square(finite_part(estimate.value), dtype=np.float64)
    return bool(variance.sum() > _COARSE**2 * signal.sum())
