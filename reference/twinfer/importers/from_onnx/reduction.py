"""Reductions, global pooling and softmax."""

from collections.abc import Callable, Sequence
from functools import partial

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.linear import product, reduce
from twinfer.importers.recipes.movement import flatten, squeeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def softmax(node: OnnxNode, x: Value) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    if node.opset >= 13:
        return x.apply(ops.Softmax(x.axis(node.get("axis", -1))))
    first = x.axis(node.get("axis", 1))
    spread = [axis for axis in range(first, x.rank) if x.shape[axis] != 1] or [first]
    if len(spread) == 1:
        return x.apply(ops.Softmax(spread[0]))
    return flatten(x, first).apply(ops.Softmax(1)).reshape(x.shape)


def _reduction(formula: Callable[[Value, Sequence[int]], Value]) -> Lowering:
    def lower(node: OnnxNode, x: Value, axes: Value | None = None) -> Value:
        default = () if node.get("noop_with_empty_axes") else range(x.rank)
        chosen = node.integers("axes", axes) or default
        y = formula(x, chosen)
        return y if node.get("keepdims", 1) else squeeze(y, chosen)

    return lower


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return reduce(x * x, axes, Reduction.SUM)


LOWERINGS: dict[str, Lowering] = {
    "GlobalAveragePool": lambda node, x: reduce(x, range(2, x.rank), Reduction.MEAN),
    "GlobalMaxPool": lambda node, x: reduce(x, range(2, x.rank), Reduction.MAX),
    "ReduceL1": _reduction(lambda x, axes: reduce(abs(x), axes, Reduction.SUM)),
    "ReduceL2": _reduction(lambda x, axes: _sum_of_squares(x, axes).map(Function.SQRT)),
    "ReduceMax": _reduction(partial(reduce, reduction=Reduction.MAX)),
    "ReduceMean": _reduction(partial(reduce, reduction=Reduction.MEAN)),
    "ReduceMin": _reduction(partial(reduce, reduction=Reduction.MIN)),
    "ReduceProd": _reduction(product),
    "ReduceSum": _reduction(partial(reduce, reduction=Reduction.SUM)),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    "Softmax": softmax,
}
