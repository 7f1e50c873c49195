"""Reductions, softmax and normalisation."""

from collections.abc import Callable, Sequence
from functools import partial

import tflite

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.importers.from_tflite.node import TfliteNode, activated
from twinfer.importers.recipes.linear import product, reduce
from twinfer.importers.recipes.movement import squeeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SMALLEST_NORM = 1e-6


def softmax(node: TfliteNode, x: Value) -> Value:
    beta: float = node.options(tflite.SoftmaxOptions).Beta()
    return (x * beta).apply(ops.Softmax(x.axis(-1)))


def l2_normalization(node: TfliteNode, x: Value) -> Value:
    norm = reduce(x * x, [-1], Reduction.SUM).map(Function.SQRT)
    return activated(x / norm.clamp(_SMALLEST_NORM), node.options(tflite.L2NormOptions))


def _reduction(formula: Callable[[Value, Sequence[int]], Value]) -> Lowering:
    def lower(node: TfliteNode, x: Value, axes: Value) -> Value:
        chosen = axes.integers("axes") if x.rank else ()
        y = formula(x, chosen)
        return y if node.options(tflite.ReducerOptions).KeepDims() else squeeze(y, chosen)

    return lower


LOWERINGS: dict[str, Lowering] = {
    "L2_NORMALIZATION": l2_normalization,
    "MEAN": _reduction(partial(reduce, reduction=Reduction.MEAN)),
    "REDUCE_MAX": _reduction(partial(reduce, reduction=Reduction.MAX)),
    "REDUCE_MIN": _reduction(partial(reduce, reduction=Reduction.MIN)),
    "REDUCE_PROD": _reduction(product),
    "SOFTMAX": softmax,
    "SUM": _reduction(partial(reduce, reduction=Reduction.SUM)),
}
