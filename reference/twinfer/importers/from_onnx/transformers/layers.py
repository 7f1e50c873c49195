"""Norms, activations and embeddings, each with the additions before it."""

from typing import Any

import numpy as np
import onnx

from twinfer.errors import UnsupportedError
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.normalization import layer_normalization, rms_normalization
from twinfer.importers.recipes.elementwise import gelu
from twinfer.importers.recipes.indexing import counting, gather
from twinfer.importers.recipes.linear import matmul, reduce
from twinfer.importers.recipes.movement import squeeze
from twinfer.importers.value import Value

_OPSET = 23
_EPSILON = float(np.float32(1e-12))
_QUICK_GELU_SLOPE = 1.702
_SUM_OUTPUT = 3


def _standard(kind: str, **attributes: Any) -> OnnxNode:
    return OnnxNode.of(onnx.helper.make_node(kind, [], [], **attributes), _OPSET)


def _layer_norm(node: OnnxNode, x: Value, gamma: Value, beta: Value | None) -> Value:
    standard = _standard("LayerNormalization", epsilon=node.get("epsilon", _EPSILON))
    return layer_normalization(standard, x, gamma, beta)[0]


def _with_sum(node: OnnxNode, y: Value, total: Value) -> list[Value]:
    """The results of a norm after a skip connection. The two between them serve training."""
    if any(node.outputs[1:_SUM_OUTPUT]):
        raise UnsupportedError("with its statistics as outputs")
    return [y, y, y, total]


def simplified_layer_normalization(node: OnnxNode, x: Value, scale: Value) -> Value:
    given = {name: node.get(name) for name in ("axis", "epsilon")}
    return rms_normalization(_standard("RMSNormalization", **given), x, scale)


def skip_layer_normalization(
    node: OnnxNode,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
) -> list[Value]:
    total = x + (bias or 0) + skip
    return _with_sum(node, _layer_norm(node, total, gamma, beta), total)


def skip_simplified_layer_normalization(
    node: OnnxNode, x: Value, skip: Value, gamma: Value, bias: Value | None = None
) -> list[Value]:
    total = x + (bias or 0) + skip
    standard = _standard("RMSNormalization", epsilon=node.get("epsilon", _EPSILON))
    return _with_sum(node, rms_normalization(standard, total, gamma), total)


def embed_layer_normalization(
    node: OnnxNode,
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> list[Value]:
    """The normalised embeddings, the count of each row's unmasked tokens, and the plain sum."""
    ids.require_rank(2, 2)
    require(bool(segments) == bool(segment_table), "segment ids and their table go together")
    total = gather(word_table, ids, 0)
    total += gather(position_table, positions or counting(ids, ids.shape, 1), 0)
    if segments and segment_table:
        total += gather(segment_table, segments, 0)
    counts = ids.constant(0, np.int32).broadcast(ids.shape[:1])
    if mask:
        is_kept = mask.map(Function.EQUAL, 1).cast(np.int32)
        counts = squeeze(reduce(is_kept, [1], Reduction.SUM), [1])
    return [_layer_norm(node, total, gamma, beta), counts, total]


def bias_gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return gelu(x + (bias or 0), approximate=False)


def fast_gelu(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return gelu(x + (bias or 0), approximate=True)


def quick_gelu(node: OnnxNode, x: Value) -> Value:
    slope: float = node.get("alpha", _QUICK_GELU_SLOPE)
    return x * (x * slope).map(Function.SIGMOID)


def fused_matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    a = a.swap_axes(-2, -1) if node.get("transA") and a.rank > 1 else a
    b = b.swap_axes(-2, -1) if node.get("transB") and b.rank > 1 else b
    alpha: float = node.get("alpha", 1)
    return matmul(a, b) * alpha
