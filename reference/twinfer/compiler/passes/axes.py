"""Arithmetic on orders of axes."""

from typing import TypeAlias, TypeVar

from twinfer.graph.types import Shape, TensorType

Order: TypeAlias = tuple[int, ...]
"""The source of each axis, as `numpy.transpose` takes it."""

_Entry = TypeVar("_Entry")


def identity(rank: int) -> Order:
    return tuple(range(rank))


def compose(first: Order, second: Order) -> Order:
    """The one transpose that does `first` and then `second`."""
    return permuted(first, second)


def permuted(entries: tuple[_Entry, ...], order: Order) -> tuple[_Entry, ...]:
    """A shape, or anything else with an entry for each axis, after a transpose."""
    return tuple(entries[axis] for axis in order)


def lifted(shape: Shape, rank: int) -> Shape:
    """`shape` as broadcasting reads it, with leading unit axes."""
    return (1,) * (rank - len(shape)) + shape


def long_axes(shape: Shape, order: Order) -> Order:
    """`order` without the unit axes, which have no say in where elements lie."""
    return tuple(axis for axis in order if shape[axis] != 1)


def is_reshape(shape: Shape, order: Order) -> bool:
    """Whether transposing to `order` leaves every element in its place."""
    return long_axes(shape, order) == long_axes(shape, identity(len(shape)))


def quantized_per_axis(tensor: TensorType) -> bool:
    """Whether it has scales along an axis, which a reshape would not renumber."""
    return tensor.quantization is not None and tensor.quantization.axis is not None


def order_before_reshape(before: Shape, after: Shape, order: Order) -> Order | None:
    """An order of `before` whose elements lie as those of `after` do in `order`, if any.

    A reshape splits and merges runs of neighbouring axes. `order` may shuffle whole runs.
    """
    if 0 in before:
        return None
    sources = long_axes(before, identity(len(before)))
    unplaced = iter(sources)
    runs: dict[int, tuple[list[int], list[int]]] = {}
    covered = needed = 1
    for axis in long_axes(after, identity(len(after))):
        if covered == needed:
            operands, results = runs[axis] = ([], [])
        results.append(axis)
        needed *= after[axis]
        while covered < needed:
            operands.append(next(unplaced))
            covered *= before[operands[-1]]
    shuffled = [runs[axis] for axis in order if axis in runs]
    if tuple(axis for _, results in shuffled for axis in results) != long_axes(after, order):
        return None
    placed = dict(zip(sources, (axis for operands, _ in shuffled for axis in operands)))
    return tuple(placed.get(axis, axis) for axis in range(len(before)))
