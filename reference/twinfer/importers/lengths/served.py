"""The calls that a padded network serves. Running one needs this, and none of the import."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from twinfer.graph.lengths import Product, Sum
from twinfer.graph.types import Array, Shape
from twinfer.importers.lengths.capacities import Demands
from twinfer.importers.lengths.following import Pattern

Formulas: TypeAlias = tuple[Product, ...]

PAST = "past"
"""How the name of an input begins that is carried from call to call."""


@dataclass(frozen=True)
class Cache:
    """An input to which the model appends rows along `axis`, to give an output.

    The padded network gives only the new rows, so a run never copies the cache's spare room.
    """

    input: str
    axis: int
    rows: Formulas
    """The live shape of the new rows."""
    starts: int | None
    """If each batch entry has a length of its own: where `Padding.starts` says where they go."""


@dataclass(frozen=True, eq=False)
class Padding:
    """Which calls a padded network serves, and how its tensors stand for theirs."""

    origin: Mapping[str, Shape]
    """The shapes of the call for which the network was read."""
    pattern: Pattern
    demands: Demands
    capacities: Mapping[Sum, int]
    lengths: str
    """The added input, which takes the values of `numbers`."""
    numbers: Formulas
    outputs: Mapping[str, Formulas]
    """The live shape of each of the model's outputs."""
    caches: Mapping[str, Cache]
    """By the output's name."""
    starts: str
    """The added output that holds the first new row of each batch entry, if a cache needs it."""

    def match(self, shapes: Mapping[str, Shape]) -> list[int] | None:
        """The variables' values in a call with these shapes, if this network serves it."""
        values = self.pattern.match(shapes)
        if values is None or self.demands.capacities(values) != self.capacities:
            return None
        return values

    def counts(self, results: Mapping[str, Array]) -> dict[str, Shape]:
        return {name: tuple(results[name].ravel().tolist()) for name in self.pattern.counts}

    def holds(self, shapes: Mapping[str, Shape]) -> list[int] | None:
        """As `match`, given the counts of a run too. Any capacity that is large enough serves."""
        values = self.pattern.match(shapes)
        if values is None or any(not 0 <= x.value(values) <= n for x, n in self.capacities.items()):
            return None
        return values
