"""Judges each trip of a loop from the state that the device stored for the trip before.

A bound that is carried through the trips would pass the signal after a few of them.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.loops import Spelling
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.pieces import Piece


def trip_by_trip(
    piece: Piece, known: Mapping[str, Array], got: Array
) -> tuple[Piece, Mapping[str, Array]]:
    """If `got` is the result of a loop, a piece that runs all its trips side by side, as rows."""
    loop = piece.nodes[-1] if piece.nodes else None
    if loop is None or not isinstance(loop.op, ops.Recur) or not got.size:
        return piece, known
    op, network, (times, rows, width) = loop.op, piece.network, got.shape
    spelling = Spelling(network, loop)
    stored = spelling.unused(f"{loop.output}, a trip earlier")
    spelling.types[stored] = network.types[loop.output].with_shape(((times - 1) * rows, width))
    first, *weights = loop.inputs[op.sequences :]
    (before,) = spelling.add(ops.Concat(0), [first, stored])
    present = [
        spelling.reshaped(name, (times * rows, network.types[name].shape[2]))
        for name in loop.inputs[: op.sequences]
    ]
    opened = spelling.finish(network, op.trip([*present, before, *weights], spelling.add)[-1])
    known = {**known, stored: np.reshape(got[:-1], (-1, width))}
    cut = Piece.cut(opened, piece.target, {*piece.sources, stored})
    trips = replace(piece, network=opened, nodes=cut.nodes, sources=cut.sources, carried=stored)
    return trips, known
