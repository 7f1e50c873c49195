"""`Attention` and `MultiHeadAttention`, and what every form of attention shares."""

import math

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.linear import matmul
from twinfer.importers.recipes.movement import concat, split, split_evenly, squeeze, stack
from twinfer.importers.translation import with_omitted
from twinfer.importers.value import Value

_MASK_FILTER = -10000.0


def attention(node: OnnxNode, x: Value, weights: Value, *optional: Value | None) -> list[Value]:
    """Attention after its own projections. The cache has the keys and values on its first axis."""
    bias, mask, past, offsets = with_omitted(optional, 4)
    weights.require_rank(2, 2)
    sizes = node.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    require(len(sizes) == 3, "qkv_hidden_sizes needs three values")
    biases = split(bias, 0, sizes) if bias else [None] * 3
    q, k, v = (
        in_heads(matmul(x, own_weights) + (own_bias or 0), node.get("num_heads", 0)).swap_axes(1, 2)
        for own_weights, own_bias in zip(split(weights, 1, sizes), biases)
    )
    if past:
        past_k, past_v = (squeeze(half, [0]) for half in split(past, 0, [1, 1]))
        k, v = concat([past_k, k], 2), concat([past_v, v], 2)
    y = _masked_attention(node, q, k, v, mask, offsets)
    return [y, stack([k, v])] if any(node.outputs[1:]) else [y]


def multi_head_attention(node: OnnxNode, q: Value, *optional: Value | None) -> list[Value]:
    """Keys and values that are already in heads are a cache, and have had their bias."""
    k, v, bias, mask, offsets, past_k, past_v = with_omitted(optional, 7)
    if not (k and v):
        raise UnsupportedError("with its queries, keys and values packed together")
    require(bool(past_k) == bool(past_v), "past keys and past values go together")
    q.require_rank(3, 3)
    width = q.shape[2]
    biases = split(bias, 0, [width, width, bias.size - 2 * width]) if bias else [None] * 3
    q, k, v = (
        x if x.rank == 4 else in_heads(x + (own or 0), node.get("num_heads", 0)).swap_axes(1, 2)
        for x, own in zip((q, k, v), biases)
    )
    if past_k and past_v:
        k, v = concat([past_k, k], 2), concat([past_v, v], 2)
    return [_masked_attention(node, q, k, v, mask, offsets), k, v]


def in_heads(x: Value, heads: int) -> Value:
    """[batch, tokens, channels] as [batch, tokens, heads, channels of a head]."""
    x.require_rank(3, 3)
    require(heads > 0 and x.shape[2] % heads == 0, f"{heads} heads do not divide {x.shape[2]}")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads))


def scaled_scores(node: OnnxNode, q: Value, k: Value) -> Value:
    require(q.shape[-1] > 0, "a head has no channels")
    scale: float = node.get("scale") or 1 / math.sqrt(q.shape[-1])
    return matmul(q, k.swap_axes(-2, -1)) * scale


def weighed(scores: Value, v: Value) -> Value:
    return matmul(scores.apply(ops.Softmax(scores.rank - 1)), v)


def joined_heads(y: Value) -> Value:
    """[batch, heads, tokens, channels of a head] as [batch, tokens, channels]."""
    batch, heads, tokens, channels = y.shape
    return y.swap_axes(1, 2).reshape((batch, tokens, heads * channels))


def _masked_attention(
    node: OnnxNode, q: Value, k: Value, v: Value, mask: Value | None, offsets: Value | None
) -> Value:
    scores = scaled_scores(node, q, k) + (offsets or 0)
    key = counting(scores, scores.shape, 3)
    if mask:
        filtered = scores.constant(node.get("mask_filter_value", _MASK_FILTER))
        scores += _is_kept(mask, key, q.shape[0]).where(scores.constant(0), filtered)
    if node.get("unidirectional"):
        latest = counting(scores, scores.shape, 2) + (k.shape[2] - q.shape[2])
        scores = (key <= latest).where(scores, -math.inf)
    return joined_heads(weighed(scores, v))


def _is_kept(mask: Value, key: Value, batch: int) -> Value:
    """A mask has an element for each key, or else each row's end and perhaps its start."""
    if mask.rank in (2, 3):
        return (mask.constant(0) < mask).reshape(
            (mask.shape[0], 1, mask.shape[1] if mask.rank == 3 else 1, mask.shape[-1])
        )
    if mask.rank != 1 or mask.size not in (batch, 2 * batch):
        raise UnsupportedError(f"with a mask of shape {list(mask.shape)}")
    limits = mask.cast(np.int64).reshape((mask.size, 1, 1, 1))
    if mask.size == batch:
        return key < limits
    ends, starts = split_evenly(limits, 0, 2)
    return (key < ends).map(ops.Function.MIN, starts <= key)
