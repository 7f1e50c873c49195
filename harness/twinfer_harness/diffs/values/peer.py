"""Judges the tensors of another runtime, whose arithmetic is less strictly defined."""

from collections.abc import Container, Mapping
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.diagnosis import diagnosed
from twinfer_harness.diffs.values.evidence import NO_EVIDENCE
from twinfer_harness.diffs.values.float32 import peak
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.roundings import is_rarely_off_by_one, rounding_nodes, rule_behind
from twinfer_harness.diffs.values.rule import judge_piece, unjudged
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_SUMS_IN_A_ROW = 2
"""So many convolutions or matrix products leave a bound far below the signal."""


class PeerJudge:
    """Takes tensors of the right types, in a topological order."""

    def __init__(
        self, network: Network, inputs: Mapping[str, Array], any_rounding: bool, may_clamp: bool
    ) -> None:
        self._network, self._any_rounding, self._may_clamp = network, any_rounding, may_clamp
        self._known = {**network.constants, **inputs}

    def judge(self, tensor: str, got: Array, named: Container[str]) -> tuple[Judgement, list[str]]:
        """The judgement and, if it is inconclusive, the `named` tensors that would settle it.

        `got` becomes the basis for later tensors, unless the tensor is known already.
        """
        piece = replace(Piece.cut(self._network, tensor, self._known), approximates=True)
        judgement = judge_piece(piece, self._known, got)
        if judgement.verdict is Verdict.DISAGREE and self._may_clamp:
            clamped = judge_piece(replace(piece, clamps=True), self._known, got)
            judgement = judgement if clamped.verdict is Verdict.DISAGREE else clamped
        if judgement.verdict is Verdict.DISAGREE and self._any_rounding:
            judgement = self._under_any_rounding(judgement, piece, got)
        if judgement.verdict is Verdict.DISAGREE:
            judgement = diagnosed(judgement, piece, self._known, got)
        self._known.setdefault(tensor, got)
        wanted = []
        if judgement.verdict is Verdict.INCONCLUSIVE and NO_EVIDENCE not in judgement.reason:
            wanted = _cuts(piece, named)
        return replace(judgement, peak=peak(got)), wanted

    @np.errstate(all="ignore")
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


def _cuts(piece: Piece, named: Container[str]) -> list[str]:
    """The tensors that would cut a piece into shallow ones, or else all that lie inside it."""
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
    return [name for name in inside if name in cuts] or inside
