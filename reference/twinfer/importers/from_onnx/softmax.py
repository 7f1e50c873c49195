"""Softmax, its logarithm and its hard form."""

from collections.abc import Callable

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.types import Shape
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.recipes.elementwise import rounded_once
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.linear import reduce
from twinfer.importers.recipes.movement import flatten
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def log(node: OnnxNode, x: Value) -> Value:
    """The logarithm. In a spelled-out LogSoftmax it is as precise as in that operator."""
    match x.producer:
        case ops.Reduce(Reduction.SUM, axes), [powers]:
            match powers.producer:
                case ops.Elementwise(Function.EXP), [shifted] if _peaks_at_zero(shifted, axes):
                    return _log_of_total(shifted.widened(), axes).cast(x.dtype)
    return x.map(Function.LOG)


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = x - reduce(x, [axis], Reduction.MAX)
    return shifted - _log_of_total(shifted, (axis,))


def _hardmax(x: Value, axis: int) -> Value:
    if not x.size:
        return x
    best = x.apply(ops.TopIndices(axis))
    return best.map(Function.EQUAL, counting(x, x.shape, axis)).cast(x.dtype)


def _log_of_total(shifted: Value, axes: Shape) -> Value:
    """log Σ eˣ for rows that peak at 0. The peaks count apart, or their 1 would swamp the rest."""
    is_peak = shifted.map(Function.EQUAL, 0)
    peaks = reduce(is_peak.cast(shifted.dtype), axes, Reduction.SUM)
    others = is_peak.where(shifted.constant(0), shifted.map(Function.EXP))
    rest = reduce(others, axes, Reduction.SUM)
    return (peaks - 1 + rest).map(Function.LOG1P)


def _peaks_at_zero(shifted: Value, axes: Shape) -> bool:
    match shifted.producer:
        case ops.Elementwise(Function.SUB), [x, peak]:
            return peak.producer == (ops.Reduce(Reduction.MAX, axes), [x])
    return False


def _over_rows(formula: Callable[[Value, int], Value]) -> Callable[[OnnxNode, Value], Value]:
    """The lowering that applies `formula` to rows. Before opset 13, a row has all later axes."""

    def lower(node: OnnxNode, x: Value) -> Value:
        first = x.axis(node.get("axis"))
        if node.opset >= 13:
            return formula(x, first)
        spread = [axis for axis in range(first, x.rank) if x.shape[axis] != 1] or [first]
        if len(spread) == 1:
            return formula(x, spread[0])
        return formula(flatten(x, first), 1).reshape(x.shape)

    return lower


LOWERINGS: dict[str, Lowering] = {
    "Hardmax": _over_rows(_hardmax),
    "Log": log,
    "LogSoftmax": rounded_once(_over_rows(_log_softmax)),
    "Softmax": _over_rows(lambda x, axis: x.apply(ops.Softmax(axis))),
}
