"""Lowering one part of a plan by many short searches, each with another capacity and tactic."""

from collections.abc import Sequence
from functools import cached_property
from math import gcd
from typing import TypeVar

from twinfer.placement.blocks import MemBlock
from twinfer.placement.bundles import Bundle, glue, singles
from twinfer.placement.first_fit import first_fit, largest_first
from twinfer.placement.lifetimes import section_spans
from twinfer.placement.skyline import SkylineSearch, Tactic

_MAX_SEARCHED = 4096
"""The search's tables grow with the square of the bundles, so more than this only get first fit."""

_MOVES_PER_BUNDLE = 3
"""The length of the shortest attempts: enough for one descent and a little backtracking."""

_ATTEMPTS_PER_LENGTH = 16
"""This many attempts share each term of the restart sequence."""

_REPAIRS = 3
"""The first attempts stay close to the best placement: a network's is wrong in few places."""

_HALVINGS = (0, 1, 0, 3, 2, 5, 4, 7)
"""Attempts take turns to aim at the goal, or at a half, a quarter... of the way down to it."""

_JITTER = range(1024, 2048)
"""Each priority is scaled by one of these at random, so by up to a factor of two."""

_FIT_BONUSES = (0, 1, 32, 32)
"""An exact fit counts for nothing, for a little, or in half the attempts for more than all else."""

_KNUTH_MULTIPLIER = 6364136223846793005

_T = TypeVar("_T")


class Packer:
    """The best placement so far of some non-empty blocks, from byte `base` upwards.

    Inside, heights count from `base` in units of the sizes' greatest common divisor.
    """

    def __init__(self, blocks: Sequence[MemBlock], base: int) -> None:
        self._base = base
        self._unit = gcd(*(block.mem_size for block in blocks))
        self._sizes = [block.mem_size // self._unit for block in blocks]
        self._exact = _Problem(singles(section_spans(blocks), self._sizes))
        self._keep(self._exact.first_fit())
        self._problems: list[_Problem] | None = None

    @property
    def top(self) -> int:
        return self._base + self._height * self._unit

    @property
    def lowest_top(self) -> int:
        """The byte below which the search has found that no placement ends."""
        return self._base + self._exact.lowest * self._unit

    def offsets(self) -> list[int]:
        return [self._base + offset * self._unit for offset in self._offsets]

    def improve(self, goal: int, max_work: int) -> int:
        """Make one attempt to end nearer to the byte `goal`, and return the work that it took."""
        if self._problems is None:
            self._problems = self._pose_problems()
            return 0
        hopeful = [problem for problem in self._problems if problem.lowest < self._height]
        if not hopeful:
            return max_work
        problem = min(hopeful, key=lambda problem: problem.search.work)
        before = problem.search.work
        goal_height = (goal - self._base) // self._unit
        offsets = problem.attempt(goal_height, self._height, self._offsets, max_work)
        if offsets:
            self._keep(offsets)
        return problem.search.work - before

    def _pose_problems(self) -> list["_Problem"]:
        """The problems to search: glued blocks are quick, but only single ones reach every plan."""
        problems = [self._exact]
        bundles = glue(self._exact.bundles)
        if len(bundles) < len(self._sizes):
            problems.insert(0, _Problem(bundles))
            self._keep(min(self._offsets, problems[0].first_fit(), key=self._height_of))
        return [problem for problem in problems if len(problem.bundles) <= _MAX_SEARCHED]

    def _keep(self, offsets: list[int]) -> None:
        self._offsets, self._height = offsets, self._height_of(offsets)

    def _height_of(self, offsets: Sequence[int]) -> int:
        return max(offset + size for offset, size in zip(offsets, self._sizes))


class _Problem:
    """One way to bundle the blocks. The offsets that come in and go out are the blocks'."""

    def __init__(self, bundles: list[Bundle]) -> None:
        self.bundles = bundles
        self.lowest = 0
        """The bundles fit in no smaller capacity."""
        self._spans = [bundle.span for bundle in bundles]
        self._sizes = [bundle.size for bundle in bundles]
        self._attempts = 0
        self._random_state = 0

    @cached_property
    def search(self) -> SkylineSearch:
        return SkylineSearch(self._spans, self._sizes)

    def first_fit(self) -> list[int]:
        return self._unbundle(first_fit(self._spans, self._sizes, largest_first(self._sizes)))

    def attempt(self, goal: int, height: int, best: list[int], max_work: int) -> list[int] | None:
        """Look for a placement lower than `best`, which has this `height`, down to `goal`."""
        gap = height - 1 - max(goal, self.lowest)
        capacity = height - 1 - (gap >> _HALVINGS[self._attempts % len(_HALVINGS)])
        length = _luby(1 + self._attempts // _ATTEMPTS_PER_LENGTH)
        self._attempts += 1
        max_moves = _MOVES_PER_BUNDLE * len(self.bundles) * length
        fits = self.search.attempt(capacity, self._draw_tactic(best), max_moves, max_work)
        if fits is False:
            self.lowest = capacity + 1
        return self._unbundle(self.search.offsets) if fits else None

    def _draw_tactic(self, best: Sequence[int]) -> Tactic:
        """A random tactic, in which bundles go by lifetime or by area."""
        weights = self._draw([self._sizes, [1] * len(self._sizes)])
        priorities = [
            (stop - first) * weight * self._draw(_JITTER)
            for (first, stop), weight in zip(self._spans, weights)
        ]
        as_best = [best[bundle.members[0][0]] for bundle in self.bundles]
        as_last = list(self.search.offsets)
        repair = self._attempts <= _REPAIRS
        return Tactic(
            lowest_first=self._draw([True, False]),
            priorities=priorities,
            fit_bonus=self._draw(_FIT_BONUSES),
            hint=as_best if repair else self._draw([None, None, as_best, as_last]),
        )

    def _draw(self, choices: Sequence[_T]) -> _T:
        """A random choice, by a linear congruential generator that no library release changes."""
        self._random_state = (self._random_state * _KNUTH_MULTIPLIER + 1) % 2**64
        return choices[self._random_state * len(choices) >> 64]

    def _unbundle(self, offsets: Sequence[int]) -> list[int]:
        placed = [
            (block, offset + within)
            for bundle, offset in zip(self.bundles, offsets)
            for block, within in bundle.members
        ]
        return [offset for _, offset in sorted(placed)]


def _luby(n: int) -> int:
    """The nth of 1, 1, 2, 1, 1, 2, 4, ...: run lengths that suit any spread of solving times."""
    while n & (n + 1):
        n -= (1 << n.bit_length() - 1) - 1
    return (n + 1) // 2
