"""Rotary embeddings."""

import numpy as np

from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.indexing import counting, gather
from twinfer.importers.recipes.movement import concat, cut, flip
from twinfer.importers.value import Value


def rotary_embedding(node: OnnxNode, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    x.require_rank(3, 4)
    cos.require_rank(2, 2)
    if x.rank == 4:
        heads = x.swap_axes(1, 2)
    else:
        count = node.get("num_heads") or x.shape[2] // max(2 * cos.shape[1], 1)
        require(count > 0, f"there cannot be {count} heads")
        heads = x.reshape((*x.shape[:2], count, x.shape[2] // count))
    if positions.size == 1:
        positions = positions.reshape(()).cast(np.int64) + counting(x, heads.shape[:2], 1)
    turned = node.get("rotary_embedding_dim") or heads.shape[3]
    require(turned == 2 * cos.shape[1], f"{turned} channels do not fit {cos.shape[1]} angles")
    y = rotated(heads, positions, cos, sin, interleaved=node.get("interleaved"))
    return y.swap_axes(1, 2) if x.rank == 4 else y.reshape(x.shape)


def rotated(x: Value, positions: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """`x` is [batch, tokens, heads, channels]. Each angle of its position turns two channels.

    Those are neighbours if `interleaved`, and otherwise half the turned channels apart.
    """
    positions.require_rank(2, 2)
    require(cos.rank == 2 and cos.shape == sin.shape, "the tables of cosines and sines differ")
    angles, channels = cos.shape[1], x.shape[3]
    require(2 * angles <= channels, f"{angles} angles do not fit {channels} channels")

    def paired(pair: int, count: int) -> tuple[int, int]:
        return (count, pair) if interleaved else (pair, count)

    def looked_up(table: Value) -> Value:
        return gather(table, positions, 0).reshape((*positions.shape, 1, *paired(1, angles)))

    pairs = cut(x, {3: slice(2 * angles)}).reshape((*x.shape[:3], *paired(2, angles)))
    signs = x.constant([-1, 1]).reshape(paired(2, 1))
    y = pairs * looked_up(cos) + flip(pairs, 4 if interleaved else 3) * signs * looked_up(sin)
    y = y.reshape((*x.shape[:3], 2 * angles))
    return y if 2 * angles == channels else concat([y, cut(x, {3: slice(2 * angles, None)})], 3)
