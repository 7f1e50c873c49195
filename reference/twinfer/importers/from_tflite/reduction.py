"""Reductions, softmax and normalisation."""

from functools import partial

import tflite

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.recipes.elementwise import rounded_once
from twinfer.importers.recipes.indexing import gather_elements
from twinfer.importers.recipes.linear import mean, reduce, running_sum
from twinfer.importers.recipes.movement import squeeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SMALLEST_NORM = 1e-6


def softmax(node: TfliteNode, x: Value) -> Value:
    beta: float = node.options(tflite.SoftmaxOptions).Beta()
    scaled = x if beta == 1 else x.widened() * beta
    return scaled.apply(ops.Softmax(x.axis(-1))).cast(x.dtype)


def log_softmax(node: TfliteNode, x: Value) -> Value:
    shifted = x - reduce(x, [-1], Reduction.MAX)
    return shifted - reduce(shifted.map(Function.EXP), [-1], Reduction.SUM).map(Function.LOG)


def l2_normalization(node: TfliteNode, x: Value) -> Value:
    norm = reduce(x * x, [-1], Reduction.SUM).map(Function.SQRT)
    return activated(x / norm.clamp(_SMALLEST_NORM), node.options(tflite.L2NormOptions))


def reduced(node: TfliteNode, x: Value, axes: Value, reduction: Reduction) -> Value:
    chosen = axes.integers("axes") if x.rank else ()
    y = mean(x, chosen) if reduction is Reduction.MEAN else reduce(x, chosen, reduction)
    return y if node.options(tflite.ReducerOptions).KeepDims() else squeeze(y, chosen)


def extreme_position(node: TfliteNode, x: Value, axis: Value, *, largest: bool) -> Value:
    along = x.axis(axis.integer("an axis"))
    positions = x.apply(ops.TopIndices(along, largest=largest))
    return squeeze(positions, [along]).cast(node.result_types[0])


def top_k(node: TfliteNode, x: Value, k: Value) -> list[Value]:
    indices = x.apply(ops.TopIndices(x.axis(-1), k.integer("k")))
    return [gather_elements(x, indices, -1), indices.cast(node.result_types[1])]


def cumulative_sum(node: TfliteNode, x: Value, axis: Value) -> Value:
    options = node.options(tflite.CumsumOptions)
    return running_sum(x, axis, exclusive=options.Exclusive(), reverse=options.Reverse())


LOWERINGS: dict[str, Lowering] = {
    "ARG_MAX": partial(extreme_position, largest=True),
    "ARG_MIN": partial(extreme_position, largest=False),
    "CUMSUM": cumulative_sum,
    "L2_NORMALIZATION": rounded_once(l2_normalization),
    "LOG_SOFTMAX": rounded_once(log_softmax),
    "MEAN": partial(reduced, reduction=Reduction.MEAN),
    "REDUCE_MAX": partial(reduced, reduction=Reduction.MAX),
    "REDUCE_MIN": partial(reduced, reduction=Reduction.MIN),
    "REDUCE_PROD": partial(reduced, reduction=Reduction.PRODUCT),
    "SOFTMAX": softmax,
    "SUM": partial(reduced, reduction=Reduction.SUM),
    "TOPK_V2": top_k,
}
