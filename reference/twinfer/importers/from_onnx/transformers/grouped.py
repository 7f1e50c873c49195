"""`GroupQueryAttention`: several heads share their keys, and each row has a length of its own."""

import math

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.transformers.attention import (
    in_heads,
    joined_heads,
    scaled_scores,
    weighed,
)
from twinfer.importers.from_onnx.transformers.rotary import rotated
from twinfer.importers.recipes.caches import appended
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.movement import cut, split, unsqueeze
from twinfer.importers.translation import with_omitted
from twinfer.importers.value import Value


def group_query_attention(node: OnnxNode, q: Value, *others: Value | None) -> list[Value]:
    """`lasts` has the position of each row's last token, and `total` is the longest row's length.

    A call whose tokens are the whole `total` is a first prompt, and starts every row afresh.
    """
    k, v, past_k, past_v, lasts, total, cos, sin, positions, offsets = with_omitted(others, 10)
    assert lasts is not None
    assert total is not None
    if node.get("smooth_softmax") == 1:
        raise UnsupportedError("with smooth_softmax")
    require(bool(past_k) == bool(past_v), "past keys and past values go together")
    q, k, v = _heads(node, q, k, v)
    batch, tokens = q.shape[:2]
    held = past_k.shape[past_k.axis(2)] if past_k else 0
    length = _total_length(total, held + tokens)
    require(length >= tokens, f"total_sequence_length is {length}, but there are {tokens} tokens")

    ends = lasts.cast(np.int64).reshape((batch,)) + 1
    is_prompt = length == tokens
    starts = ends.constant(0).broadcast([batch]) if is_prompt else ends - tokens
    is_wrong = (ends < (1 if is_prompt else tokens)).map(Function.MAX, ends.constant(length) < ends)
    is_wrong = is_wrong.map(Function.MAX, ends.constant(held) < starts)
    misfit = abs(total.cast(np.int64).reshape(()) - length) + is_wrong.cast(np.int64)
    # Lengths that do not fit the cache become an index out of range, which the run reports.
    starts += ends.constant([0]).apply(ops.Gather(0), misfit)

    own_positions = unsqueeze(starts, [1]) + counting(q, (batch, tokens), 1)
    if node.get("do_rotary"):
        require(cos and sin, "do_rotary needs the tables of cosines and sines")
        assert cos is not None
        assert sin is not None
        if positions and is_prompt:
            positions = cut(positions, {0: slice(1), 1: slice(1)}).cast(np.int64) + own_positions
        at, interleaved = positions or own_positions, node.get("rotary_interleaved")
        q, k = (rotated(x, at, cos, sin, interleaved=interleaved) for x in (q, k))
    k, v = (
        appended(past, new.swap_axes(1, 2), None if is_prompt else starts, max(length, held))
        for past, new in ((past_k, k), (past_v, v))
    )
    return [_attended(node, q.swap_axes(1, 2), k, v, own_positions, ends, offsets), k, v]


def _heads(node: OnnxNode, q: Value, k: Value | None, v: Value | None) -> list[Value]:
    heads, groups = node.get("num_heads", 0), node.get("kv_num_heads", 0)
    require(min(heads, groups) > 0 and heads % groups == 0, f"{groups} groups of {heads} heads")
    if k and v:
        return [in_heads(q, heads), in_heads(k, groups), in_heads(v, groups)]
    require(not (k or v), "keys and values go together")
    return split(in_heads(q, heads + 2 * groups), 2, [heads, groups, groups])


def _total_length(total: Value, grown: int) -> int:
    """If only the run can tell, the cache is taken to grow by the new tokens."""
    try:
        length = total.integer("total_sequence_length")
    except UnsupportedError:
        return grown
    # The comparison tells an import that follows lengths how the two are related.
    return grown if length == grown else length


def _attended(
    node: OnnxNode,
    q: Value,
    k: Value,
    v: Value,
    positions: Value,
    ends: Value,
    offsets: Value | None,
) -> Value:
    """The heads of a group get an axis of their own, along which the keys broadcast."""
    batch, heads, tokens, channels = q.shape
    groups, keys = k.shape[1:3]
    grouped = (batch, groups, heads // groups, tokens)
    scores = scaled_scores(node, q.reshape((*grouped, channels)), unsqueeze(k, [2]))
    scores = scores.reshape((batch, heads, tokens, keys))
    if (cap := node.get("softcap", 0)) > 0:
        scores = (scores / cap).map(Function.TANH) * cap
    scores += offsets or 0
    key, position = counting(scores, scores.shape, 3), positions.reshape((batch, 1, tokens, 1))
    is_seen = key < ends.reshape((batch, 1, 1, 1))
    if node.get("causal", 1):
        is_seen = is_seen.map(Function.MIN, key <= position)
    if (window := node.get("local_window_size", -1)) >= 0:
        # A padded token looks back from its row's end, so that it sees some key.
        latest = position.map(Function.MIN, ends.reshape((batch, 1, 1, 1)) - 1)
        is_seen = is_seen.map(Function.MIN, latest - window < key)
    scores = is_seen.where(scores, -math.inf).reshape((*grouped, keys))
    y = weighed(scores, unsqueeze(v, [2]))
    return joined_heads(y.reshape((batch, heads, tokens, v.shape[3])))
