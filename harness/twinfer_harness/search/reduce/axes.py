"""Finds the axes that must keep one extent, and shortens them together."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from twinfer.graph import ops
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Shape, TensorType
from twinfer_harness.search.case import Case

Axis: TypeAlias = tuple[str, int]
"""A tensor, and a position in its shape."""


def dimensions(network: Network) -> list[list[Axis]]:
    """All axes, in sets that shrink together, the longest first."""
    sets = {(x, i): [(x, i)] for x, tensor in network.types.items() for i in range(tensor.rank)}
    for node in network.nodes:
        for a, b in _ties(node, network):
            if sets[a] is not sets[b] and extent(network, a) == extent(network, b):
                sets[a] += sets[b]
                sets.update(dict.fromkeys(sets[b], sets[a]))
    distinct = {id(axes): axes for axes in sets.values()}.values()
    return sorted(distinct, key=lambda axes: -extent(network, axes[0]))


def extent(network: Network, axis: Axis) -> int:
    return network.types[axis[0]].shape[axis[1]]


def shortened(case: Case, axes: Sequence[Axis], kept: range) -> Case:
    """With only the positions `kept` of those axes. Raises `GraphError` if that cannot be."""
    types, cuts = case.network.types, _with_groups(case.network, dict.fromkeys(axes, kept))

    def refit(node: Node, operands: Sequence[TensorType]) -> ops.Op:
        result = node.outputs[0]
        shape = enumerate(types[result].shape)
        wanted = tuple(len(cuts.get((result, i), range(n))) for i, n in shape)
        return _refitted(node.op, types[node.inputs[0]].shape, [x.shape for x in operands], wanted)

    leaves = case.leaves
    for (name, axis), cut in cuts.items():
        if name in leaves:
            part = slice(cut.start, cut.stop)
            leaves[name] = leaves[name][(slice(None),) * axis + (part,)].copy()
    return case.rebuilt(leaves=leaves, refit=refit)


def _with_groups(network: Network, cuts: dict[Axis, range]) -> dict[Axis, range]:
    """A filter that loses groups of input channels loses their output channels too."""
    for node in network.nodes:
        if isinstance(node.op, ops.Filter) and node.op.groups > 1:
            x, weights = node.inputs[:2]
            channels = x, node.op.layout.channel_axis(network.types[x].rank)
            if (kept := cuts.get(channels)) and (weights, 0) not in cuts:
                outputs, depth = network.types[weights].shape[:2]
                width = outputs // node.op.groups
                start, count = kept.start // depth * width, max(len(kept) // depth, 1) * width
                tied = next(axes for axes in dimensions(network) if (weights, 0) in axes)
                cuts = dict.fromkeys(tied, range(start, start + count)) | cuts
    return cuts


def _ties(node: Node, network: Network) -> Iterator[tuple[Axis, Axis]]:
    """Pairs of axes that stay equal, if they are equal now."""

    def axes(name: str) -> list[Axis]:
        return [(name, i) for i in range(network.types[name].rank)]

    x, *others = operands = [axes(name) for name in node.inputs]
    y = axes(node.outputs[0])
    match node.op:
        case ops.Filter(layout=layout, groups=groups):
            weights, channel = others[0], layout.channel_axis(len(x))
            yield from (pair for i, pair in enumerate(zip(x, y)) if i != channel)
            yield from ((operand[0], y[channel]) for operand in others)
            yield x[channel], weights[1 if groups == 1 else 0]
        case ops.MatMul():
            (b,) = others
            yield from ((x[-1], b[-2]), (x[-2], y[-2]), (b[-1], y[-1]))
            for operand in operands:
                yield from zip(reversed(operand[:-2]), reversed(y[:-2]))
        case ops.BatchNorm(axis=axis):
            yield from zip(x, y)
            yield from ((x[axis], vector) for (vector,) in others)
        case ops.Reorder(sources=sources):
            yield from ((x[source], to) for source, to in zip(sources, y))
        case ops.Gather(axis=axis):
            yield from zip([*x[:axis], *others[0], *x[axis + 1 :]], y)
        case ops.Recur(sequences=count):
            yield from (pair for axes in operands[:count] for pair in zip(axes, y))
            yield from zip(operands[count], y[1:])
            yield from ((axis, y[2]) for axes in operands[count + 1 :] for axis in axes)
        case ops.Suppress():
            yield from ((x[0], y[0]), (x[1], y[1]), (x[0], others[0][0]), (x[2], others[0][1]))
        case ops.Reshape(shape=shape):
            kept = _kept_axes(network.types[node.inputs[0]].shape, shape)
            yield from ((x[source], y[to]) for to, source in kept.items())
        case _:
            for operand in operands:
                for result in node.outputs:
                    yield from zip(reversed(operand), reversed(axes(result)))


def _kept_axes(before: Shape, after: Shape) -> dict[int, int]:
    """For each axis that a reshape neither splits nor merges, where it was."""
    places = {(math.prod(before[:i]), n): i for i, n in enumerate(before) if n > 1}
    keys = ((math.prod(after[:i]), n) for i, n in enumerate(after))
    return {i: places[key] for i, key in enumerate(keys) if key in places}


def _refitted(op: ops.Op, before: Shape, operands: Sequence[Shape], wanted: Shape) -> ops.Op:
    """`op` for operands of these shapes, the first of which was `before`."""
    x = operands[0]
    match op:
        case ops.Filter(window=window, layout=layout):
            _, depth, *kernel = operands[1]
            groups = layout.unpack(x)[1] // max(depth, 1)
            return replace(op, window=_narrowed(window, tuple(kernel)), groups=groups)
        case ops.Pool(window=window, layout=layout):
            room = zip(window.kernel, layout.unpack(x)[2], window.pads, window.dilations)
            fitting = tuple(min(k, (n + sum(pad) - 1) // d + 1) for k, n, pad, d in room)
            return replace(op, window=replace(window, kernel=fitting))
        case ops.Broadcast():
            return ops.Broadcast(wanted)
        case ops.Reshape(shape=shape):
            kept = {to: x[source] for to, source in _kept_axes(before, shape).items()}
            return ops.Reshape(_factored(math.prod(x), kept, wanted))
        case ops.Slice(steps=steps) if min(x, default=1) > 0:
            starts = tuple(min(start, n - 1) for start, n in zip(op.starts, x))
            room_left = (len(range(n)[start::step]) for n, start, step in zip(x, starts, steps))
            return ops.Slice(starts, steps, tuple(map(min, wanted, room_left)))
        case ops.Split(axis=axis):
            sizes = list(op.sizes)
            for _ in range(before[axis] - x[axis]):
                sizes[sizes.index(max(sizes))] -= 1
            return ops.Split(axis, tuple(sizes))
        case ops.Resize(axes=samplings):
            resized = (
                s and replace(s, size=min(size, -(-s.size * now // was)))
                for s, size, now, was in zip(samplings, wanted, x, before)
            )
            return replace(op, axes=tuple(resized))
        case ops.Suppress(axis=axis) | ops.TopIndices(axis=axis):
            return replace(op, count=min(wanted[axis], x[axis]))
    return op


def _narrowed(window: ops.Window, kernel: Shape) -> ops.Window:
    """A kernel that loses taps loses the padding that they needed."""
    pads = tuple(
        (a, b) if now == was else (min(a, now // 2), min(b, (now - 1) // 2))
        for (a, b), now, was in zip(window.pads, kernel, window.kernel)
    )
    return replace(window, kernel=kernel, pads=pads)


def _factored(size: int, fixed: dict[int, int], like: Shape) -> Shape:
    """A shape of `size` elements, with the `fixed` extents and the others close to `like`."""
    shape, left = dict(fixed), size // math.prod(fixed.values())
    free = sorted(set(range(len(like))) - set(fixed), key=like.__getitem__)
    for axis in free:
        shape[axis] = left if axis == free[-1] else math.gcd(like[axis], left) or 1
        left //= shape[axis] or 1
    return tuple(shape[axis] for axis in range(len(like)))
