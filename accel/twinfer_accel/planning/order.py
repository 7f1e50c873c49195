"""An order of steps that lowers the peak of live bytes, by beam search."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, Optional

from twinfer.backends.plan import PlannedTensor, Step

_BEAM = 12
"""Partial orders kept at each length."""
_CHOICES = 6
"""Ready steps tried from each."""
_STRETCH = 512
"""Steps are reordered within stretches of this many. The three limits keep the work linear."""


class _Partial(NamedTuple):
    peak: int
    live: int
    done: int
    """A bit for each step taken."""
    ready: tuple[int, ...]
    step: int
    before: Optional["_Partial"]


class _Search:
    """`kept` holds the roots that outlive `steps`."""

    def __init__(
        self, steps: Sequence[Step], tensors: Mapping[str, PlannedTensor], kept: Container[str]
    ) -> None:
        makers = {name: index for index, step in enumerate(steps) for name in step.outputs}
        self._followers: list[list[int]] = [[] for _ in steps]
        self._needs = [0] * len(steps)
        self._users: defaultdict[str, int] = defaultdict(int)
        self._roots = []
        for index, step in enumerate(steps):
            for maker in {makers[name] for name in step.inputs if name in makers}:
                self._followers[maker].append(index)
                self._needs[index] |= 1 << maker
            roots = {tensors[x].root for x in (*step.inputs, *step.outputs) if x in tensors}
            self._roots.append(roots)
            for root in roots:
                self._users[root] |= 1 << index
        self._sizes = {root: tensors[root].info.total_size for root in self._users}
        self._inputs = self._users.keys() - makers.keys()
        self._kept = kept
        ready = tuple(index for index, needs in enumerate(self._needs) if not needs)
        held = sum(self._sizes[root] for root in self._inputs)
        self.start = _Partial(held, held, 0, ready, -1, None)

    def take(self, state: _Partial, step: int) -> _Partial:
        done, live = state.done | 1 << step, state.live
        for root in self._roots[step]:
            if root not in self._inputs and not self._users[root] & state.done:
                live += self._sizes[root]
        peak = max(state.peak, live)
        for root in self._roots[step]:
            if root not in self._kept and not self._users[root] & ~done:
                live -= self._sizes[root]
        freed = tuple(index for index in self._followers[step] if not self._needs[index] & ~done)
        at = state.ready.index(step)
        return _Partial(
            peak, live, done, freed + state.ready[:at] + state.ready[at + 1 :], step, state
        )


def lowest_peak_order(steps: Sequence[Step], tensors: Mapping[str, PlannedTensor]) -> list[Step]:
    read = {name for step in steps for name in step.inputs}
    kept = {tensors[name].root for step in steps for name in step.outputs if name not in read}
    backwards: list[Step] = []
    for start in reversed(range(0, len(steps), _STRETCH)):
        stretch = steps[start : start + _STRETCH]
        backwards += _last_first(stretch, _Search(stretch, tensors, kept))
        kept.update(tensors[x].root for step in stretch for x in step.inputs if x in tensors)
    return backwards[::-1]


def _last_first(steps: Sequence[Step], search: _Search) -> list[Step]:
    """A beam search. The given order keeps readers near producers, so it wins a tie."""
    given, beam = search.start, [search.start]
    for index in range(len(steps)):
        given = search.take(given, index)
        options = [search.take(state, step) for state in beam for step in state.ready[:_CHOICES]]
        best: dict[int, _Partial] = {}
        for state in sorted([given, *options], key=lambda state: (state.peak, state.live)):
            best.setdefault(state.done, state)
        beam = list(best.values())[:_BEAM]
    last, order = beam[0] if beam[0].peak < given.peak else given, []
    while last.before is not None:
        order.append(steps[last.step])
        last = last.before
    return order
