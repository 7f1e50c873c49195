"""Imports a model once for every call that meets the assumptions of the import."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from twinfer.graph.lengths import Assumption, SettledError, Sum, Variables
from twinfer.graph.network import Network
from twinfer.graph.types import Shape
from twinfer.importers.shapes import DeclaredShape, Open, Shapes

_SHORTEST = 2
"""An empty axis and an axis of one element, which broadcasts, are always fixed."""

Axis = tuple[str, int]
"""An input's name and one of its axes."""


@dataclass(frozen=True)
class Pattern:
    """The shapes of the inputs for which an import holds."""

    shapes: Mapping[tuple[Sum, ...], Sequence[str]]
    """Each shape, with the inputs that have it."""
    sources: Sequence[Axis]
    """Where a call gives each variable."""
    assumptions: Collection[Assumption]

    def match(self, shapes: Mapping[str, Shape]) -> list[int] | None:
        """The variables' values in a call with these shapes, if the import holds for it."""
        if len(shapes) != sum(map(len, self.shapes.values())):
            return None
        if any(len(shapes.get(name, ())) <= axis for name, axis in self.sources):
            return None
        values = [shapes[name][axis] for name, axis in self.sources]
        if min(values) < _SHORTEST:
            return None
        for sums, names in self.shapes.items():
            shape = tuple(total.value(values) for total in sums)
            if any(shapes.get(name) != shape for name in names):
                return None
        return values if all(each.holds(values) for each in self.assumptions) else None


def follow_lengths(
    read: Callable[[Shapes], Network],
    declared: Mapping[str, DeclaredShape],
    shapes: Mapping[str, Shape],
) -> tuple[Network, Pattern] | None:
    """The network with a length for each open axis that it can follow, if there is any.

    Axes of one extent start as one variable. Each attempt that meets an equation, or needs a plain
    number, leaves a variable fewer for the next.
    """
    sources: dict[int, Axis] = {}
    sums = {name: [Sum(extent) for extent in shape] for name, shape in shapes.items()}
    for name, axis in _free_axes(declared, shapes):
        sources.setdefault(shapes[name][axis], (name, axis))
        sums[name][axis] = Sum.variable(list(sources).index(shapes[name][axis]))
    while any(total.terms for shape in sums.values() for total in shape):
        variables = Variables(list(sources))
        try:
            network = read({name: list(map(variables.extent, sums[name])) for name in sums})
        except SettledError as error:
            sums = {name: [x.substituted(error.definitions) for x in sums[name]] for name in sums}
            continue
        inputs: dict[tuple[Sum, ...], list[str]] = {}
        for name, shape in sums.items():
            inputs.setdefault(tuple(shape), []).append(name)
        return network, Pattern(inputs, list(sources.values()), frozenset(variables.assumptions))
    return None


def _free_axes(declared: Mapping[str, DeclaredShape], shapes: Mapping[str, Shape]) -> list[Axis]:
    """The open axes that may be lengths. A first axis is taken for the batch, and never padded."""
    return [
        (name, axis)
        for name, shape in shapes.items()
        for axis, dimension in enumerate(declared[name].dimensions or ())
        if isinstance(dimension, Open) and axis > 0 and shape[axis] >= _SHORTEST
    ]
