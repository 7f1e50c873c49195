"""Finds the 16-bit format whose numbers a result has, or the logits behind it."""

import math
from collections.abc import Mapping

import numpy as np

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.bounds.movement import Rearrangement, undone
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.naming.fingerprints import BITS_OF_PROOF
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.ensemble import store_format
from twinfer_harness.diffs.values.sampling.machines import holds, nearest
from twinfer_harness.diffs.values.sampling.replicas import exact_target
from twinfer_harness.results.arithmetic import BRAIN_FLOAT, HALF, SINGLE, Arithmetic, Format

_SIGMOID = ops.Elementwise(ops.Function.SIGMOID)
_SUB = ops.Elementwise(ops.Function.SUB)
_ROUND_NUMBERS = Format("round numbers", 2)
"""A fault gives 0, ½ or 6 as readily as rounding does."""
_MOST_LOGITS = 64
_SHARE_ON_THE_GRID = 3 / 4
"""Rounding may have taken the other logits below a power of two, where the grid is finer."""
_SPARE_BITS = 1
"""Each further gap must prove so much more. One that is on the grid proves five or more."""


def stored_format(
    piece: Piece, known: Mapping[str, Array], got: Array, declared: Arithmetic
) -> Format | None:
    """The coarsest one that has left its mark, if that is coarser than `declared`."""
    own = store_format(piece.network, piece.target, declared)
    if own is None:
        return None
    formats = [each for each in (BRAIN_FLOAT, HALF) if each.bits < own.bits]
    for format_ in formats:
        if holds(format_, got):
            # A quantiser's steps may be numbers of the format, in any arithmetic.
            exact = exact_target(piece, known)
            is_telling = nearest(exact, format_) != nearest(exact, SINGLE)
            telling = finite_part(np.abs(got[is_telling]))
            distinct = np.unique(telling[nearest(telling, _ROUND_NUMBERS) != telling]).size
            if distinct * (own.bits - format_.bits) >= BITS_OF_PROOF:
                return format_
    logits = _logits_behind(piece, known, got) if formats and got.dtype == np.float32 else None
    return next((x for x in formats if logits and logits.bits(x) >= BITS_OF_PROOF), None)


class _Logits:
    """Float32 probabilities give away the gaps between their logits, to about 24 bits.

    A gap between two numbers of a format lies on the grid of the smaller one.
    """

    def __init__(self, gaps: Array, exact: Array, sizes: Array, blur: Array) -> None:
        usable = np.isfinite(gaps) & np.isfinite(exact) & (gaps != 0)
        self._gaps, first = np.unique(np.abs(gaps[usable]), return_index=True)
        self._exact, self._sizes, self._blur = (x[usable][first] for x in (exact, sizes, blur))

    def bits(self, format_: Format) -> float:
        """How rarely chance would put so many of the gaps so near to the format's grid."""
        step = np.ldexp(1.0, np.frexp(self._sizes)[1] - format_.bits)
        offsets, exact_offsets = (
            np.abs(x - np.rint(x / step) * step) for x in (self._gaps, self._exact)
        )
        chances = np.maximum(2 * offsets, self._blur) / step
        sharpest = np.argsort(self._blur / step, kind="stable")
        telling = sharpest[(exact_offsets > self._blur)[sharpest]][:_MOST_LOGITS]
        count = math.ceil(_SHARE_ON_THE_GRID * len(telling))
        if not count:
            return 0.0
        chance = float(np.sort(chances[telling])[count - 1])
        bits = -count * math.log2(chance) - math.log2(math.comb(len(telling), count))
        return bits - _SPARE_BITS * (count - 1)


def _logits_behind(piece: Piece, known: Mapping[str, Array], got: Array) -> _Logits | None:
    """Those of the softmax, log-softmax or sigmoid that ends the piece, if one does."""
    network, nodes = piece.network, list(piece.nodes)
    while nodes and isinstance(move := nodes[-1].op, Rearrangement):
        got = undone(move, got, network.types[nodes.pop().inputs[0]])
    if not nodes:
        return None
    last, got = nodes[-1], got.astype(np.float64)
    name, axis = last.inputs[0], _shifted_axis(network, last)
    if axis is not None:
        first = network.producers.get(name)
        if first in nodes and _shifted_axis(network, first) == axis:
            name = first.inputs[0]
        logs, blur = got, 2 * SINGLE.unit * np.maximum(np.abs(got), 1)
    elif isinstance(last.op, ops.Softmax):
        axis, logs, blur = last.op.axis, _logs(got), np.full(got.shape, SINGLE.unit)
    elif last.op == _SIGMOID:
        logs, blur = _logs(got) - _logs(1 - got), SINGLE.unit / (1 - got)
    else:
        return None
    logits = exact_target(Piece.cut(network, name, known), known).astype(np.float64)
    if axis is None:
        return _Logits(logs, logits, np.abs(logits), blur)
    at = logits.argmax(axis, keepdims=True)
    top, top_log = (np.take_along_axis(x, at, axis) for x in (logits, logs))
    return _Logits(logs - top_log, logits - top, np.minimum(np.abs(logits), np.abs(top)), blur)


def _shifted_axis(network: Network, node: Node) -> int | None:
    """The axis along which the node subtracts one number, as a log-softmax does twice."""
    if node.op != _SUB:
        return None
    rows, shifts = (network.types[name].shape for name in node.inputs)
    axes = [axis for axis, (row, shift) in enumerate(zip(rows, shifts)) if row != shift]
    is_shift = len(rows) == len(shifts) and len(axes) == 1 and shifts[axes[0]] == 1
    return axes[0] if is_shift else None


def _logs(p: Array) -> Array:
    """NaN for a subnormal number, which has too few bits."""
    return np.where(p > SINGLE.smallest, np.log(p), np.nan)
