"""Reductions and global pooling."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from twinfer.graph.ops import Function, Reduction
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.elementwise import lp_norm, rounded_once
from twinfer.importers.recipes.linear import mean, reduce
from twinfer.importers.recipes.movement import squeeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def _reduction(formula: Callable[[Value, Sequence[int]], Value]) -> Lowering:
    """`formula` keeps the reduced axes, and may compute in a wider type."""

    def lower(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
        default = () if node.get("noop_with_empty_axes") else range(x.rank)
        chosen = node.integers("axes", axes) or default
        y = formula(x, chosen).cast(x.dtype)
        return y if node.get("keepdims", 1) else squeeze(y, chosen)

    return lower


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return reduce(x, axes, Reduction.SUM)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    x = x.widened()
    return _sum(x * x, axes)


def _global_lp_pool(node: OnnxNode, x: Value) -> Value:
    return lp_norm(x, node.get("p"), partial(_sum, axes=range(2, x.rank)))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    """The shift stays finite, so that infinite terms do not turn into NaN."""
    x = x.as_float()
    largest = float(np.finfo(x.dtype).max)
    shift = reduce(x, axes, Reduction.MAX).clamp(-largest, largest)
    return _sum((x - shift).map(Function.EXP), axes).map(Function.LOG) + shift


LOWERINGS: dict[str, Lowering] = {
    "GlobalAveragePool": lambda node, x: reduce(x, range(2, x.rank), Reduction.MEAN),
    "GlobalLpPool": rounded_once(_global_lp_pool),
    "GlobalMaxPool": lambda node, x: reduce(x, range(2, x.rank), Reduction.MAX),
    "ReduceL1": _reduction(lambda x, axes: _sum(abs(x), axes)),
    "ReduceL2": _reduction(lambda x, axes: _sum_of_squares(x.as_float(), axes).map(Function.SQRT)),
    "ReduceLogSum": _reduction(lambda x, axes: _sum(x.as_float(), axes).map(Function.LOG)),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(partial(reduce, reduction=Reduction.MAX)),
    "ReduceMean": _reduction(mean),
    "ReduceMin": _reduction(partial(reduce, reduction=Reduction.MIN)),
    "ReduceProd": _reduction(partial(reduce, reduction=Reduction.PRODUCT)),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(_sum_of_squares),
}
