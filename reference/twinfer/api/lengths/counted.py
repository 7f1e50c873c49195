"""Padded networks with lengths that depend on data. Only a run shows whether one serves a call."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from twinfer.api.compiled import AssumptionError, CompiledModel
from twinfer.api.lengths.padded import PaddedCall
from twinfer.errors import OperandError
from twinfer.graph.types import Array, Shape
from twinfer.importers.lengths.served import Padding

KEPT = 8

_Served: TypeAlias = tuple[PaddedCall, dict[str, Array]]


class Counted(NamedTuple):
    model: CompiledModel
    padding: Padding

    def given(self, shapes: Mapping[str, Shape]) -> list[int] | None:
        """The lengths that the inputs give, if there is room for them."""
        room = {name: x.shape for name, x in self.model.inputs.items()}
        del room[self.padding.lengths]
        if room.keys() != shapes.keys() or any(
            len(shape) != len(room[name]) or any(a > b for a, b in zip(shape, room[name]))
            for name, shape in shapes.items()
        ):
            return None
        return self.padding.pattern.given(shapes)

    def may_serve(self, seen: Mapping[str, Shape]) -> bool:
        """Whether it holds for these shapes and counts, or has a count that is not among them."""
        names = [name for names in self.padding.pattern.shapes.values() for name in names]
        is_known = all(name in seen for name in names)
        return not is_known or self.padding.holds({x: seen[x] for x in names}) is not None


class CountedNetworks:
    """Tries the likeliest network, then others that hold its counts, and then makes a new one.

    `compile_` gives the network for a call, or None if the import cannot follow its lengths.
    """

    def __init__(self, compile_: Callable[[Mapping[str, Array]], Counted | None]) -> None:
        self._compile, self._lock = compile_, threading.Lock()
        self._recent: list[Counted] = []
        self._can_follow = True
        self._last: tuple[int, dict[str, Shape]] = 1, {}
        """The longest input length of the last call, and its counts."""

    def run(self, arrays: Mapping[str, Array]) -> _Served | None:
        """The call as it turned out and its outputs, or None if it needs an exact network."""
        shapes = {name: x.shape for name, x in arrays.items()}
        seen = dict(shapes)  # Each run adds its counts, though they may have gone wrong.
        for network in self._likeliest_first(shapes):
            if network.may_serve(seen) and (served := self._try(network, arrays, seen)):
                return served
        with self._lock:
            fresh = self._compile(arrays) if self._can_follow else None
            self._can_follow = fresh is not None
        return fresh and self._try(fresh, arrays, seen)

    def _likeliest_first(self, shapes: Mapping[str, Shape]) -> list[Counted]:
        """The smallest that would hold the last counts, had they grown as the inputs have."""
        length, counts = self._last

        def rank(network: Counted) -> tuple[bool, int]:
            now = max(network.given(shapes) or [1])
            grown = {name: tuple(n * now // length for n in x) for name, x in counts.items()}
            return not network.may_serve({**shapes, **grown}), sum(
                network.padding.capacities.values()
            )

        return sorted(self._recent, key=rank)

    def _try(
        self, network: Counted, arrays: Mapping[str, Array], seen: dict[str, Shape]
    ) -> _Served | None:
        (model, padding), shapes = network, {name: x.shape for name, x in arrays.items()}
        if (given := network.given(shapes)) is None:
            return None
        call = PaddedCall(model, padding, shapes, given)
        try:
            results = model.run(call.padded(arrays))
        except (AssumptionError, OperandError):
            return None  # An index may be out of range only because a count was.
        counts = padding.counts(results)
        seen |= counts
        if (variables := padding.holds(shapes | counts)) is None:
            return None
        with self._lock:
            self._recent = [network, *(x for x in self._recent if x is not network)][:KEPT]
            self._last = max(given, default=1), counts
        call = replace(call, variables=variables)
        return call, call.cut(results)
