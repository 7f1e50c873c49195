"""A runtime need not read the tensors that it dumps: it may keep them wider, or fuse them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.float32 import peak
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.ensemble import Sampler, selects, store_format
from twinfer_harness.diffs.values.sampling.verdict import can_sample, sample
from twinfer_harness.results.arithmetic import FORMATS, SINGLE
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_FUSED_LEVELS = 4
"""How many dumped tensors in a row a runtime is taken to fuse through."""
_FUSION_ERROR = 256
"""In roundings of a tensor's peak, the most that is put down to such a fusion."""


def if_fused(
    piece: Piece,
    known: Mapping[str, Array],
    got: Array,
    failed: Judgement,
    sound: Mapping[str, Piece],
) -> Judgement:
    """A better judgement, or else `failed`. `sound` has the earlier pieces that did not fail."""
    network, arithmetic = piece.network, piece.arithmetic
    if not can_sample(piece) or all(selects(network, node) for node in piece.nodes):
        return failed
    formats = {x: store_format(network, x, arithmetic) for x in piece.sources if x in sound}
    if narrow := {x for x, format_ in formats.items() if format_ not in (None, SINGLE)}:
        judgement = sample(Sampler(known, arithmetic, unrounded=narrow), piece, got).judgement()
        if judgement.verdict is not Verdict.DISAGREE:
            return replace(judgement, arithmetic=("kept wider than dumped",))
    format_ = store_format(network, piece.target, arithmetic)
    if not (format_ and failed.worst):
        return failed
    if abs(failed.worst.got - failed.worst.expected) <= _FUSION_ERROR * format_.unit * peak(got):
        for longer in _from_earlier(piece, sound):
            judgement = sample(Sampler(known, arithmetic), longer, got).judgement()
            if judgement.verdict is Verdict.AGREE:
                return replace(judgement, arithmetic=("fused through dumped tensors",))
    return failed


def _from_earlier(piece: Piece, sound: Mapping[str, Piece]) -> Iterator[Piece]:
    """Ever longer pieces, each of which works out the latest float that the last one read."""
    network = piece.network
    for _ in range(_FUSED_LEVELS):
        floats = [x for x in piece.sources if x in sound and network.types[x].dtype in FORMATS]
        if not floats:
            return
        latest = max(floats, key=network.positions.__getitem__)
        sources = piece.sources - {latest} | sound[latest].sources
        piece = Piece.cut(network, piece.target, sources, piece.arithmetic)
        if not can_sample(piece):
            return
        yield piece
