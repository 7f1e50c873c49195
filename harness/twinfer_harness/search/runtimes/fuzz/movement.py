"""Rearrangements that cancel, merge or sink through other operators, or only seem to."""

import numpy as np

from twinfer_harness.search.runtimes.fuzz.graph import Graph, Tensor
from twinfer_harness.search.runtimes.fuzz.pointwise import activation

_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
_END = 2**63 - 1


def _sliced(g: Graph, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    return g("Slice", x, *(g.integers([number]) for number in (start, end, axis, step)))


def _with_axis(g: Graph, x: Tensor) -> Tensor:
    """An operator whose attributes a transpose must rewrite, to pass through it."""
    axis = g.axis(x)
    match g.pick("softmax", "reduce", "concat", "slice", "pad", "gather", "tile", "sum", "weights"):
        case "softmax":
            return g(g.pick("Softmax", "LogSoftmax"), x, axis=axis)
        case "reduce":
            return g.reduce(g.pick(*_REDUCTIONS), x, [axis], g.pick(1, 1, 0))
        case "concat":
            return g("Concat", x, g.pick(x, g.weights(*x.shape)), axis=axis)
        case "slice":
            return _sliced(
                g, x, axis, *g.pick((0, _END, 1), (0, _END, 2), (1, _END, 1), (-1, -_END, -1))
            )
        case "pad":
            return g("Pad", x, g.integers(g.rng.integers(0, 2, 2 * x.rank)))
        case "gather":
            indices = g.pick(np.arange(x.shape[axis]), g.rng.permutation(x.shape[axis]), [-1, 0], 0)
            return g("Gather", x, g.integers(indices), axis=axis)
        case "tile":
            return g("Tile", x, g.integers(g.rng.integers(1, 3, x.rank)))
        case "sum":
            return g("CumSum", x, g.integers(axis), reverse=g.pick(0, 1), exclusive=g.pick(0, 1))
    return g.binary(g.pick("Add", "Mul", "Sub"), x, g.along(x, axis))


def transposes(g: Graph, x: Tensor) -> Tensor:
    order = g.permutation(x)
    x = g("Transpose", x, perm=order)
    for _ in range(g.pick(0, 1, 1, 2)):
        x = _with_axis(g, x) if g.maybe(0.8) else activation(g, x)
    inverse = list(map(int, np.argsort(order))) if x.rank == len(order) else g.permutation(x)
    return g("Transpose", x, perm=g.usually(inverse, g.permutation(x)))


def operators_with_axes(g: Graph, x: Tensor) -> Tensor:
    return _with_axis(g, _with_axis(g, x))


def reshapes(g: Graph, x: Tensor) -> Tensor:
    shape = x.shape
    for _ in range(g.pick(1, 2)):
        match g.pick("flatten", "unsqueeze", "copy", "shuffle", "expand"):
            case "flatten":
                x = g("Flatten", x, axis=g.axis(x))
            case "unsqueeze":
                x = g("Unsqueeze", x, g.integers([g.axis(x)]))
            case "copy":
                x = g.reshape(x, 0, -1)
            case "shuffle":
                x = g.reshape(x, *map(int, g.rng.permutation(x.shape)))
            case _:
                x = g("Expand", x, g.integers([1] * g.pick(1, x.rank, x.rank + 1)))
        if g.maybe():
            x = activation(g, x) if g.maybe() else _with_axis(g, x)
    return g.reshape(x, *shape) if np.prod(shape) == np.prod(x.shape) and g.maybe() else x


def reductions(g: Graph, x: Tensor) -> Tensor:
    kind = g.pick(*_REDUCTIONS)
    for _ in range(2):
        axes = sorted({g.axis(x) % x.rank for _ in range(g.pick(1, 1, 2))})
        x = g.reduce(g.usually(kind, *_REDUCTIONS), x, axes, g.pick(0, 1))
    return x


def split_and_join(g: Graph, x: Tensor) -> Tensor:
    axis = g.axis(x)
    extent = x.shape[axis]
    middle = g.pick(1, extent // 2)
    match g.pick("split", "slices", "strides", "gathers"):
        case "split":
            parts = g.nodes("Split", [x, g.integers([middle, extent - middle])], 2, axis=axis)
        case "slices":
            start = g.usually(middle, middle - 1, 0)
            parts = [_sliced(g, x, axis, 0, middle), _sliced(g, x, axis, start, extent)]
        case "strides":
            parts = [_sliced(g, x, axis, start, _END, 2) for start in (0, 1)]
        case _:
            indices = range(min(extent, 4))
            parts = [g("Gather", x, g.integers([g.usually(i, -1)]), axis=axis) for i in indices]
    parts = [activation(g, part) if g.maybe(0.25) else part for part in parts]
    return g("Concat", *g.pick(parts, parts, parts[::-1]), axis=g.usually(axis, g.axis(x)))


def shuffles(g: Graph, x: Tensor) -> Tensor:
    """Channel shuffle, depth to space and space to depth, as reshapes around a transpose."""
    x = g.with_rank(x, 4)
    n, c, h, w = x.shape
    parts, order, result = g.pick(
        ((n, 2, c // 2, h, w), [0, 2, 1, 3, 4], (n, c, h, w)),
        ((n, 2, 2, c // 4, h, w), [0, 3, 4, 1, 5, 2], (n, c // 4, 2 * h, 2 * w)),
        ((n, c // 4, 2, 2, h, w), [0, 1, 4, 2, 5, 3], (n, c // 4, 2 * h, 2 * w)),
        ((n, c, h // 2, 2, w // 2, 2), [0, 3, 5, 1, 2, 4], (n, 4 * c, h // 2, w // 2)),
    )
    x = g.reshape(x, *parts)
    x = g("Transpose", x, perm=g.usually(order, g.permutation(x)))
    return g.reshape(x, *g.usually(result, (*result[:2], result[3], result[2])))


PATTERNS = (
    *(transposes, transposes, operators_with_axes, reshapes),
    *(reductions, split_and_join, shuffles),
)
