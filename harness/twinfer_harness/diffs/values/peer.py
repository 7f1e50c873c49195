"""Judges the tensors of another runtime, under the arithmetic that was declared for it."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import replace

import numpy as np

from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.diagnosis import diagnosed
from twinfer_harness.diffs.values.estimate import Context, Estimate, NoBoundError
from twinfer_harness.diffs.values.evidence import NO_EVIDENCE
from twinfer_harness.diffs.values.float32 import finite_part, peak
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.roundings import is_rarely_off_by_one, rounding_nodes, rule_behind
from twinfer_harness.diffs.values.rule import judge_estimate, judge_piece, unjudged
from twinfer_harness.diffs.values.sampling.deviations import suits_winograd
from twinfer_harness.diffs.values.sampling.ensemble import Sampler, selects, store_format
from twinfer_harness.diffs.values.sampling.fits import Fit, fitting
from twinfer_harness.diffs.values.sampling.replicas import half_overflows
from twinfer_harness.diffs.values.sampling.verdict import can_sample, sample
from twinfer_harness.results.arithmetic import FORMATS, HALF, SINGLE, Arithmetic, coarsest
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_SUMS_IN_A_ROW = 2
"""So many convolutions or matrix products leave a bound far below the signal."""
_DEEPEST_BOUND = 4
"""After more float sums in a row than this, a bound is not worth working out."""
_COARSE = HALF.unit / 4
"""A bound whose deviation is a larger share of the signal could hide half precision."""
_FUSED_LEVELS = 4
"""How many dumped tensors in a row a runtime is taken to fuse through."""
_FUSION_ERROR = 256
"""In roundings of a tensor's peak, the most that is put down to such a fusion."""


class PeerJudge:
    """Judges each of the `dumped` tensors from the nearest earlier ones, in a topological order.

    They and the inputs have the model's shapes and types.
    """

    def __init__(
        self,
        network: Network,
        dumped: Mapping[str, Array],
        arithmetic: Arithmetic,
        may_clamp: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        self._network, self._arithmetic = network, arithmetic
        self._may_clamp, self._progress = may_clamp, progress
        self._known = {**dumped, **network.constants}
        self._pieces: dict[str, Piece] = {}
        earlier = {*network.constants, *network.inputs}
        computed = (name for name in dumped if name not in earlier)
        for name in sorted(computed, key=network.positions.__getitem__):
            self._pieces[name] = self._cut(name, earlier)
            earlier.add(name)
        self._samplers: dict[Arithmetic, Sampler] = {}
        self._verdicts: dict[str, Verdict] = {}

    @np.errstate(all="ignore")
    def judge(self, tensor: str, got: Array) -> Judgement:
        """A tensor that is judged again, under an alias, must equal its first copy."""
        is_first = tensor in self._pieces and tensor not in self._verdicts
        piece = self._pieces[tensor] if is_first else self._cut(tensor, self._known)
        sampler = self._sampler(self._arithmetic) if piece.nodes else self._lone_sampler()
        try:
            judgement, sampled = self._attempt(piece, got, sampler)
        except OperandError as error:
            if Verdict.DISAGREE not in self._verdicts.values():
                raise
            judgement, sampled = unjudged(piece, str(error), got.size), None
        if judgement.verdict is Verdict.DISAGREE:
            judgement = self._if_fused(piece, got, judgement) or judgement
        if judgement.verdict is Verdict.DISAGREE:
            judgement = diagnosed(judgement, piece, self._known, got, sampled)
            judgement = self._with_overflow(judgement, piece, got)
        if is_first:
            self._verdicts[tensor] = judgement.verdict
        return replace(judgement, peak=peak(got))

    @np.errstate(all="ignore")
    def fit(self, tensor: str, established: Collection[Arithmetic]) -> Fit | None:
        """The arithmetic that explains a tensor which disagrees."""
        if self._verdicts.get(tensor) is not Verdict.DISAGREE:
            return None
        piece, got = self._pieces[tensor], self._known[tensor]
        has_floats = any(self._network.types[x.output].dtype in FORMATS for x in piece.nodes)
        if not (has_floats and can_sample(piece)):
            return None
        return fitting(
            *(piece, self._known, got, self._arithmetic, established),
            lambda arithmetic: sample(self._sampler(arithmetic), piece, got),
        )

    def tensors_to_add(self, tensor: str, judgement: Judgement, named: Container[str]) -> list[str]:
        """The `named` tensors that would settle a judgement, or narrow its fault down."""
        if self._verdicts.get(tensor) in (None, Verdict.AGREE) or NO_EVIDENCE in judgement.reason:
            return []
        return _cuts(self._pieces[tensor], named, judgement.verdict is Verdict.DISAGREE)

    def _cut(self, tensor: str, known: Container[str]) -> Piece:
        return replace(Piece.cut(self._network, tensor, known), approximates=True)

    def _sampler(self, arithmetic: Arithmetic) -> Sampler:
        if arithmetic not in self._samplers:
            pieces = filter(can_sample, self._pieces.values())
            self._samplers[arithmetic] = Sampler(
                self._known, arithmetic, pieces, (), self._progress
            )
        return self._samplers[arithmetic]

    def _lone_sampler(self, unrounded: Container[str] = ()) -> Sampler:
        return Sampler(self._known, self._arithmetic, unrounded=unrounded)

    def _attempt(
        self, piece: Piece, got: Array, sampler: Sampler
    ) -> tuple[Judgement, Estimate | None]:
        """The judgement and, if samples gave it, what they allow."""
        bounded = None
        if not can_sample(piece) or self._has_use_for_bounds(piece):
            bounded, is_sharp = self._by_bounds(piece, got)
            if is_sharp or not can_sample(piece):
                return bounded, None
        trial = sample(sampler, piece, got)
        judgement = trial.judgement()
        if (
            bounded
            and bounded.verdict is Verdict.AGREE
            and judgement.verdict is not Verdict.DISAGREE
        ):
            return bounded, None
        return judgement, trial.estimate

    def _has_use_for_bounds(self, piece: Piece) -> bool:
        """Bounds hold for the model's own types and direct sums, and only a few sums deep."""
        arithmetic, types = self._arithmetic, self._network.types
        names = [*piece.sources, *(node.output for node in piece.nodes)]
        for own in {FORMATS.get(types[name].dtype) for name in names}:
            if own and (coarsest(own, arithmetic.stores) != own or arithmetic.sums != SINGLE):
                return False
        for node in piece.nodes:
            own = FORMATS.get(types[node.output].dtype)
            if own and isinstance(node.op, ops.Filter | ops.MatMul):
                if own.bits > arithmetic.factors.bits:
                    return False
                if arithmetic.winograd and suits_winograd(node.op):
                    return False
        return _float_sums(piece) <= _DEEPEST_BOUND

    def _by_bounds(self, piece: Piece, got: Array) -> tuple[Judgement, bool]:
        """The judgement, and whether samples have nothing to add to it."""
        try:
            estimate = piece.evaluate(self._known, Context())
        except NoBoundError as error:
            return unjudged(piece, str(error), got.size), False
        judgement = judge_estimate(piece, self._known, got, estimate)
        if judgement.verdict is Verdict.AGREE:
            return judgement, _float_sums(piece) <= 1 and not _could_hide_half(estimate, got)
        if judgement.verdict is Verdict.DISAGREE and self._may_clamp:
            clamped = judge_piece(replace(piece, clamps=True), self._known, got)
            judgement = judgement if clamped.verdict is Verdict.DISAGREE else clamped
        if judgement.verdict is Verdict.DISAGREE and self._arithmetic.any_rounding:
            judgement = self._under_any_rounding(judgement, piece, got)
        is_open = judgement.verdict is Verdict.INCONCLUSIVE and NO_EVIDENCE not in judgement.reason
        return judgement, not is_open

    def _under_any_rounding(self, strict: Judgement, piece: Piece, got: Array) -> Judgement:
        rule, count = rule_behind(piece, self._known, got), len(rounding_nodes(piece))
        if not rule and count == 1 and is_rarely_off_by_one(piece, self._known, got):
            rule = "rarely off by one"
        if rule:
            return Judgement(
                strict.tensor, strict.nodes, Verdict.AGREE, elements=got.size, arithmetic=(rule,)
            )
        if count > 1:
            reason = f"{strict.reason}, but {count} nodes round, and each may magnify the last"
            return unjudged(piece, reason, got.size)
        return strict

    def _if_fused(self, piece: Piece, got: Array, failed: Judgement) -> Judgement | None:
        """A better judgement, if the runtime need not have read the tensors that it dumped."""
        if not can_sample(piece) or all(selects(self._network, node) for node in piece.nodes):
            return None
        formats = {x: store_format(self._network, x, self._arithmetic) for x in piece.sources}
        narrow = {x for x in self._sound_sources(piece) if formats[x] not in (None, SINGLE)}
        if narrow:
            judgement = sample(self._lone_sampler(narrow), piece, got).judgement()
            if judgement.verdict is not Verdict.DISAGREE:
                return replace(judgement, arithmetic=("kept wider than dumped",))
        format_ = store_format(self._network, piece.target, self._arithmetic)
        if not (format_ and failed.worst):
            return None
        if not abs(failed.worst.got - failed.worst.expected) <= _FUSION_ERROR * format_.unit * peak(
            got
        ):
            return None
        for longer in self._from_earlier(piece):
            judgement = sample(self._lone_sampler(), longer, got).judgement()
            if judgement.verdict is Verdict.AGREE:
                return replace(judgement, arithmetic=("fused through dumped tensors",))
        return None

    def _sound_sources(self, piece: Piece) -> list[str]:
        """The computed tensors that the piece reads, less those that disagree."""
        return [x for x in piece.sources if self._verdicts.get(x) not in (None, Verdict.DISAGREE)]

    def _from_earlier(self, piece: Piece) -> Iterator[Piece]:
        """Ever longer pieces, each of which works out the latest float that the last one read."""
        for _ in range(_FUSED_LEVELS):
            floats = [x for x in self._sound_sources(piece) if self._known[x].dtype in FORMATS]
            if not floats:
                return
            latest = max(floats, key=self._network.positions.__getitem__)
            piece = self._cut(piece.target, piece.sources - {latest} | self._pieces[latest].sources)
            if not can_sample(piece):
                return
            yield piece

    def _with_overflow(self, judgement: Judgement, piece: Piece, got: Array) -> Judgement:
        """Names where half precision first overflows, if the result looks as if it has."""
        if got.dtype.kind != "f" or (np.isfinite(got) & (np.abs(got) != 65504)).all():
            return judgement
        overflows = half_overflows(piece, self._known)
        if not overflows:
            return judgement
        first, more = overflows[0], len(overflows) - 1
        cause = (
            f"overflow, if it ran in half precision: {first.tensor!r} reaches {first.peak:.6g} "
            f"at {first.node}, beyond 65,504"
        )
        cause += f", and so do {more} later tensors" if more else ""
        return replace(judgement, pattern="; ".join(filter(None, [judgement.pattern, cause])))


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


def _cuts(piece: Piece, named: Container[str], has_fault: bool) -> list[str]:
    """The tensors that would cut a piece into shallow ones, or else all that lie inside it.

    Dumping a tensor can undo a fusion, and a fault with it. So a fault gets only those around sums.
    """
    inside = [
        name
        for node in piece.nodes
        for name in node.outputs
        if name in named and name != piece.target
    ]
    if rounding_nodes(piece):
        return inside
    depths: dict[str, int] = {}
    cuts = set()
    for node in piece.nodes:
        is_sum = isinstance(node.op, ops.Filter | ops.MatMul)
        for name in node.inputs:
            if is_sum and name in named and depths.get(name, 0) >= _SUMS_IN_A_ROW:
                cuts.add(name)
                depths[name] = 0
        depth = int(is_sum) + max(depths.get(name, 0) for name in node.inputs)
        depths.update(dict.fromkeys(node.outputs, depth))
    if has_fault and not cuts:
        sums = (node for node in piece.nodes if isinstance(node.op, ops.Filter | ops.MatMul))
        cuts = {name for node in sums for name in (*node.inputs, *node.outputs)}
    return [name for name in inside if name in cuts or not (cuts or has_fault)]
