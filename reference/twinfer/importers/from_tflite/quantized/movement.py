"""Operators that move or select stored values."""

import numpy as np
import tflite

from twinfer.errors import UnsupportedError
from twinfer.importers.from_tflite import elementwise, logic, movement, reduction, resize
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.from_tflite.quantized.encoding import (
    Encoding,
    encoding_of,
    result_encoding,
    round_away,
    tabulated,
)
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def concatenation(node: TfliteNode, *parts: Value) -> Value:
    if node.options(tflite.ConcatenationOptions).FusedActivationFunction():
        raise UnsupportedError("on quantised tensors with a fused activation")
    return movement.concatenation(node, *(_converted(x, result_encoding(node)) for x in parts))


def pad(node: TfliteNode, x: Value, pads: Value, fill: Value | None = None) -> Value:
    return movement.pad(node, x, pads, fill or _zero(node, x))


def space_to_batch_nd(node: TfliteNode, x: Value, block: Value, pads: Value) -> Value:
    return movement.space_to_batch_nd(node, x, block, pads, fill=_zero(node, x))


def _zero(node: TfliteNode, x: Value) -> Value:
    return x.constant(result_encoding(node).zero_point)


def _converted(x: Value, target: Encoding) -> Value:
    """`x` in the encoding of `target`, converted in float32 as LiteRT's concatenation does."""
    source = encoding_of(x)
    if source == target:
        return x
    ratio = source.scale * (1 / target.scale)

    def entries(every: Value) -> Value:
        reals = every.array("a table").astype(np.float32) * ratio - source.zero_point * ratio
        return every.constant((round_away(reals) + target.zero_point).clip(*target.limits))

    y = tabulated(x, entries)
    y.builder.set_quantization(y.name, target.quantization)
    return y


LOWERINGS: dict[str, Lowering] = {
    **movement.LOWERINGS,
    **{kind: elementwise.LOWERINGS[kind] for kind in ("CAST", "MAXIMUM", "MINIMUM")},
    **{k: reduction.LOWERINGS[k] for k in ("ARG_MAX", "ARG_MIN", "REDUCE_MAX", "REDUCE_MIN")},
    **{kind: logic.LOWERINGS[kind] for kind in ("SELECT", "SELECT_V2")},
    "CONCATENATION": concatenation,
    "PAD": pad,
    "PADV2": pad,
    "RESIZE_NEAREST_NEIGHBOR": resize.resize_nearest_neighbor,
    "SPACE_TO_BATCH_ND": space_to_batch_nd,
    "TOPK_V2": reduction.top_k,
}
