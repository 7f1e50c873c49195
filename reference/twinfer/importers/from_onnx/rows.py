"""Operators that work along one axis: running sums and products, and selection."""

from functools import partial

from twinfer.graph import ops
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.elementwise import rounded_once
from twinfer.importers.recipes.indexing import gather_elements
from twinfer.importers.recipes.linear import running_sum
from twinfer.importers.recipes.movement import flip, pad, squeeze
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def cumulative_sum(node: OnnxNode, x: Value, axis: Value) -> Value:
    return running_sum(x, axis, exclusive=node.get("exclusive"), reverse=node.get("reverse"))


def cumulative_product(node: OnnxNode, x: Value, axis: Value) -> Value:
    """Each round doubles the number of factors that every product holds."""
    along = x.axis(axis.integer("an axis"))

    def delayed(y: Value, steps: int) -> Value:
        pads = tuple((steps, -steps) if other == along else (0, 0) for other in range(y.rank))
        return pad(y, pads, fill=y.constant(1))

    x = flip(x, along) if node.get("reverse") else x
    x = delayed(x, 1) if node.get("exclusive") and x.size else x
    for bit in range(max(x.shape[along] - 1, 0).bit_length()):
        x = x * delayed(x, 2**bit)
    return flip(x, along) if node.get("reverse") else x


def top_k(node: OnnxNode, x: Value, k: Value | None = None) -> list[Value]:
    axis = x.axis(node.get("axis"))
    count = node.get("k") if k is None else k.integer("k")
    indices = x.apply(ops.TopIndices(axis, count, bool(node.get("largest", 1))))
    return [gather_elements(x, indices, axis), indices]


def arg_best(node: OnnxNode, x: Value, *, largest: bool) -> Value:
    axis = x.axis(node.get("axis"))
    op = ops.TopIndices(axis, largest=largest)
    if node.get("select_last_index"):
        from_end = flip(x, axis).apply(op)
        indices = from_end.constant(x.shape[axis] - 1) - from_end
    else:
        indices = x.apply(op)
    return indices if node.get("keepdims") else squeeze(indices, [axis])


LOWERINGS: dict[str, Lowering] = {
    "ArgMax": partial(arg_best, largest=True),
    "ArgMin": partial(arg_best, largest=False),
    "CumProd": rounded_once(cumulative_product),
    "CumSum": cumulative_sum,
    "TopK": top_k,
}
