"""Imports a model once for every call that meets the assumptions of the import."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from twinfer.errors import UnsupportedError
from twinfer.graph.lengths import Assumption, SettledError, Sum, Variables
from twinfer.graph.network import Network
from twinfer.graph.types import Shape
from twinfer.importers.arguments import Arguments, InputSource
from twinfer.importers.shapes import DeclaredShape, Open, Shapes

_SHORTEST = 2
"""An empty axis and an axis of one element, which broadcasts, are always fixed."""
_LONGEST = 2**30
"""A larger count stands for the end of an axis."""

Axis = tuple[str, int]
"""An input's name and one of its axes, or an output that holds counts and one of its elements."""


@dataclass(frozen=True)
class Pattern:
    """The shapes of the inputs for which an import holds, and the counts that it may compute.

    An output that holds counts is treated like an input whose shape they are.
    """

    shapes: Mapping[tuple[Sum, ...], Sequence[str]]
    """Each shape, with the inputs that have it."""
    sources: Sequence[Axis]
    """Where a call gives each variable."""
    assumptions: Collection[Assumption]
    counts: Sequence[str] = ()

    def given(self, shapes: Mapping[str, Shape]) -> list[int]:
        """The values of the first variables, which are not counts."""
        return [shapes[name][axis] for name, axis in self.sources if name not in self.counts]

    def match(self, shapes: Mapping[str, Shape]) -> list[int] | None:
        """The variables' values in a call with these shapes, if the import holds for it."""
        if len(shapes) != sum(map(len, self.shapes.values())):
            return None
        if any(len(shapes.get(name, ())) <= axis for name, axis in self.sources):
            return None
        values = [shapes[name][axis] for name, axis in self.sources]
        if min(values, default=_SHORTEST) < _SHORTEST:
            return None
        for sums, names in self.shapes.items():
            shape = tuple(total.value(values) for total in sums)
            if set(map(shapes.get, names)) != {shape}:
                return None
        return values if all(each.holds(values) for each in self.assumptions) else None


def follow_lengths(
    read: Callable[[Shapes, Arguments | None], Network],
    declared: Mapping[str, DeclaredShape],
    shapes: Mapping[str, Shape],
    inputs: InputSource | None = None,
) -> tuple[Network, Pattern, list[int]] | None:
    """The network with a length for each open axis that it can follow, if there is any.

    With `inputs`, it also follows counts that depend on them. The variables' values come last.

    Numbers that are equal start as one variable. Each attempt that meets an equation, or needs a
    plain number, leaves a variable fewer for the next.
    """
    free, meanings = _free_axes(declared, shapes), dict[int, Sum]()
    while True:
        attempt = _Attempt(meanings)
        followed = {
            name: attempt.extents(name, shape, [axis for own, axis in free if own == name])
            for name, shape in shapes.items()
        }
        if not (inputs or attempt.has_length):
            return None
        try:
            network = read(followed, Arguments(inputs, (), attempt.counted) if inputs else None)
        except SettledError as error:
            meanings = {x: total.substituted(error.definitions) for x, total in meanings.items()}
        else:
            is_settled = meanings and not attempt.has_length
            return None if is_settled else (network, attempt.pattern(), list(meanings))


class _Attempt:
    def __init__(self, meanings: dict[int, Sum]) -> None:
        self._meanings = meanings
        """What each variable's present value stands for, in the order of the variables."""
        self._values = list(meanings)
        self._variables = Variables(self._values)
        self._sums: dict[str, tuple[Sum, ...]] = {}
        self._sources: dict[int, Axis] = {}
        self._counts: list[str] = []

    @property
    def has_length(self) -> bool:
        return any(total.terms for sums in self._sums.values() for total in sums)

    def extents(self, name: str, numbers: Sequence[int], free: Iterable[int]) -> list[int]:
        """`numbers`, with a length at each of the `free` positions."""
        sums = list(map(Sum, numbers))
        for at in free:
            if numbers[at] not in self._meanings:
                self._meanings[numbers[at]] = Sum.variable(len(self._values))
                self._values.append(numbers[at])
            self._sources.setdefault(numbers[at], (name, at))
            sums[at] = self._meanings[numbers[at]]
        self._sums[name] = tuple(sums)
        return list(map(self._variables.extent, sums))

    def counted(self, output: str, numbers: Sequence[int]) -> list[int]:
        self._counts.append(output)
        free = (at for at, number in enumerate(numbers) if _SHORTEST <= number <= _LONGEST)
        return self.extents(output, numbers, free)

    def pattern(self) -> Pattern:
        names: dict[tuple[Sum, ...], list[str]] = {}
        for name, sums in self._sums.items():
            names.setdefault(sums, []).append(name)
        if self._sources.keys() != self._meanings.keys():
            raise UnsupportedError("a count of an earlier attempt has become a constant")
        sources = [self._sources[value] for value in self._values]
        return Pattern(names, sources, frozenset(self._variables.assumptions), tuple(self._counts))


def _free_axes(declared: Mapping[str, DeclaredShape], shapes: Mapping[str, Shape]) -> list[Axis]:
    """The open axes that may be lengths. A first axis is taken for the batch, and never padded."""
    return [
        (name, axis)
        for name, shape in shapes.items()
        for axis, dimension in enumerate(declared[name].dimensions or ())
        if isinstance(dimension, Open) and axis > 0 and shape[axis] >= _SHORTEST
    ]
