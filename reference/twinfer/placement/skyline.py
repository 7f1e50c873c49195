"""Depth-first search for a placement within a given capacity.

Blocks are stacked from the bottom up, so a state is a skyline, the floor of each section, and the
set of blocks that remain. A move takes one section of a valley in the skyline and either puts a
block on its floor or leaves that floor empty for good. Every placement in which no block can drop
any lower is reached in this way, once.

A dead end returns a *conflict*: the sections that it depends on, as a bit mask. The search jumps
back over every move that touched none of them, remembers the conflict, and turns to sections that
often fail before the others.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from operator import ge
from typing import NamedTuple

from twinfer.placement.block_sets import BlockSets, members, range_mask
from twinfer.placement.lifetimes import Span

_SOLVED = 0
"""The empty conflict."""

_MOVE_WORK = 60
"""The work counted for a move, besides one unit for each section or block that it looks at."""

_RECALLED = 8
"""How many of a valley's latest conflicts are compared with the present state."""

_Key = tuple[int, int, int, int]
"""A valley's first section, stop, floor and candidates."""

_Step = Generator["_Step", int, int]
"""A call that yields its recursive calls, is sent their conflicts and returns its own."""


@dataclass(frozen=True)
class Tactic:
    """The order in which one attempt makes its choices."""

    lowest_first: bool
    """Fill the lowest valley next, rather than the one with the fewest ways to go on."""
    priorities: Sequence[int]
    """The block with the highest is tried first."""
    fit_bonus: int
    """A priority doubles this many times for each valley edge or wall that the block meets."""
    hint: Sequence[int] | None
    """Offsets to try before all others, so that what was good in an earlier placement stays."""


class _Valley(NamedTuple):
    """Level sections with no lower neighbour. The smallest `rank` is filled next."""

    rank: tuple[int, ...]
    first: int
    stop: int
    pivot: int
    candidates: int


class _Nogood(NamedTuple):
    """With these blocks remaining and floors this high, the capacity is too small."""

    first: int
    stop: int
    floors: list[int]
    remaining: int
    capacity: int


class SkylineSearch:
    """Attempts on one set of non-empty blocks; each learns from those before it.

    Heights are stored doubled. An odd floor 2h + 1 says that no block starts at h in that section.
    """

    _capacity: int
    _tactic: Tactic
    _floor: list[int]
    _slack: list[int]
    """The bytes that each section can still lose: capacity, less floor and remaining blocks."""

    def __init__(self, spans: Sequence[Span], sizes: Sequence[int]) -> None:
        self._spans = [(first + 1, stop + 1) for first, stop in spans]
        self._sizes = [2 * size for size in sizes]
        self._sets = BlockSets(self._spans, self._sizes)
        self._sky = 4 * sum(self._sizes)
        """The floor of a section in which no block remains: above any other."""
        self._failures = [1] * len(self._sets.live)
        self._nogoods: dict[_Key, list[_Nogood]] = {}
        self.work = 0
        """The work done in all attempts."""
        self.offsets = [0] * len(sizes)
        """Where each block was last put: a whole placement after an attempt that succeeded."""

    def attempt(self, capacity: int, tactic: Tactic, max_moves: int, max_work: int) -> bool | None:
        """Whether the blocks fit in `capacity`, or None if a limit came before the answer."""
        self._capacity, self._tactic = 2 * capacity, tactic
        self._floor = [0 if live else self._sky for live in self._sets.live]
        self._slack = [self._capacity - load for load in self._sets.load]
        self._failures = [(count + 1) // 2 for count in self._failures]
        work_limit = self.work + max_work
        self.work += _MOVE_WORK + 4 * len(self._sizes)
        stack = [self._explore(self._sets.everything, [], 1, len(self._floor) - 1)]
        conflict = None
        while stack:
            try:
                stack.append(next(stack[-1]) if conflict is None else stack[-1].send(conflict))
            except StopIteration as finished:
                conflict = finished.value
                if conflict == _SOLVED:
                    return True
                stack.pop()
                continue
            conflict = None
            max_moves -= 1
            if max_moves < 0 or self.work > work_limit:
                return None
        return False

    def _explore(self, remaining: int, valleys: list[_Valley], first: int, stop: int) -> _Step:
        """Go on from a move that changed sections [first, stop); `valleys` predate that move."""
        if not remaining:
            return _SOLVED
        self.work += _MOVE_WORK + len(valleys)
        valleys = [valley for valley in valleys if valley.stop < first or valley.first > stop]
        valleys += self._find_valleys(remaining, first - 1, stop)
        valley = min(valleys)
        if not valley.candidates:
            return (yield from self._flood(remaining, valleys, valley))
        key = valley.first, valley.stop, self._floor[valley.first], valley.candidates
        conflict = self._recall(key, remaining)
        if conflict:
            return conflict
        return (yield from self._branch(remaining, valleys, valley, key))

    def _branch(self, remaining: int, valleys: list[_Valley], valley: _Valley, key: _Key) -> _Step:
        """Try each candidate on the floor of the pivot section, and then none."""
        floor, live, pivot = self._floor, self._sets.live, valley.pivot
        height = floor[pivot]
        reasons = range_mask(valley.first - 1, valley.stop + 1)
        blocks, may_stay_empty = self._choices(remaining, valley)
        for block in blocks:
            first, stop = self._spans[block]
            top, rest = height + self._sizes[block], remaining ^ (1 << block)
            floor[first:stop] = [top if here & rest else self._sky for here in live[first:stop]]
            self.offsets[block] = height // 2
            self.work += (stop - first) // 4
            conflict = (
                self._overflow(rest, first, -1)
                or self._overflow(rest, stop - 1, 1)
                or (yield self._explore(rest, valleys, first, stop))
            )
            floor[first:stop] = [height] * (stop - first)
            if not conflict & range_mask(first, stop):
                return conflict
            reasons |= conflict
        if may_stay_empty:
            floor[pivot] += 1
            conflict = yield self._explore(remaining, valleys, pivot, pivot + 1)
            floor[pivot] -= 1
            if not conflict >> pivot & 1:
                return conflict
            reasons |= conflict
        elif not blocks:
            self._failures[pivot] += 1
        self._remember(key, remaining, reasons)
        return reasons

    def _choices(self, remaining: int, valley: _Valley) -> tuple[list[int], bool]:
        """The blocks to try on the pivot, best first, and whether it may stay empty instead."""
        live, height = self._sets.live, self._floor[valley.pivot]
        left, right = self._walls(remaining, valley)
        spanning = valley.candidates & live[valley.first] & live[valley.stop - 1]
        if spanning and left == right == self._sky:
            # Nothing else remains here, so the block can go under all the others at no loss.
            return [spanning.bit_length() - 1], False
        tactic = self._tactic

        def merit(block: int) -> tuple[bool, int]:
            (first, stop), top = self._spans[block], height + self._sizes[block]
            fit = 0
            if first == valley.first:
                fit += 2 if top == left else 1
            if stop == valley.stop:
                fit += 2 if top == right else 1
            hinted = tactic.hint is not None and 2 * tactic.hint[block] == height
            return hinted, tactic.priorities[block] << fit * tactic.fit_bonus

        blocks = members(valley.candidates & live[valley.pivot])
        self.work += 4 * len(blocks)
        blocks.sort(key=merit, reverse=True)
        unlike: dict[tuple[Span, int], int] = {}
        for block in blocks:
            unlike.setdefault((self._spans[block], self._sizes[block]), block)
        return list(unlike.values()), self._slack[valley.pivot] > 0

    def _flood(self, remaining: int, valleys: list[_Valley], valley: _Valley) -> _Step:
        """Raise a valley that takes no block to its lower wall, and lose the bytes between."""
        floor, slack, first, stop = self._floor, self._slack, valley.first, valley.stop
        reasons = range_mask(first - 1, stop + 1)
        height, level = floor[first], min(self._walls(remaining, valley))
        lost = level // 2 * 2 - height // 2 * 2
        before = slack[first:stop]
        if min(before) < lost + level % 2:
            self._failures[first + before.index(min(before))] += 1
            return reasons
        inside = members(remaining & self._sets.inside(first, stop))
        self.work += len(inside)
        if any(self._sizes[block] <= lost for block in inside):
            # That block could drop into the gap, which another branch has tried.
            return reasons
        floor[first:stop] = [level] * (stop - first)
        slack[first:stop] = [spare - lost for spare in before]
        conflict = yield self._explore(remaining, valleys, first, stop)
        floor[first:stop] = [height] * (stop - first)
        slack[first:stop] = before
        return conflict | reasons if conflict & range_mask(first, stop) else conflict

    def _walls(self, remaining: int, valley: _Valley) -> tuple[int, int]:
        """The floors on either side. A side that no remaining block crosses is as high as any."""
        crossing = self._sets.crossing
        return (
            self._floor[valley.first - 1] if crossing[valley.first] & remaining else self._sky,
            self._floor[valley.stop] if crossing[valley.stop] & remaining else self._sky,
        )

    def _find_valleys(self, remaining: int, low: int, high: int) -> list[_Valley]:
        """The valleys that hold a section from `low` to `high`, both inclusive."""
        floor, crossing = self._floor, self._sets.crossing
        while floor[low - 1] == floor[low] and crossing[low] & remaining:
            low -= 1
        found, stop = [], low
        while stop <= high:
            first, height = stop, floor[stop]
            stop += 1
            if height == self._sky:
                continue
            while floor[stop] == height and crossing[stop] & remaining:
                stop += 1
            if floor[first - 1] < height and crossing[first] & remaining:
                continue
            if floor[stop] < height and crossing[stop] & remaining:
                continue
            found.append(self._rate_valley(remaining, first, stop))
        self.work += (stop - low) // 2
        return found

    def _rate_valley(self, remaining: int, first: int, stop: int) -> _Valley:
        """The valley with its pivot: the section with the fewest ways to go on per failure."""
        height = self._floor[first]
        candidates = 0 if height % 2 else remaining & self._sets.inside(first, stop)
        if not candidates:
            return _Valley(rank=(-1,), first=first, stop=stop, pivot=first, candidates=0)
        live, slack, failures = self._sets.live, self._slack, self._failures
        self.work += stop - first
        ratings = [
            (((ways + 1 if slack[s] > 0 else ways) << 16) // failures[s], s)
            for s in range(first, stop)
            if (ways := (candidates & live[s]).bit_count()) or not slack[s]
        ]
        ease, pivot = min(ratings)
        rank = (height, ease) if self._tactic.lowest_first and ease else (ease,)
        return _Valley(rank, first, stop, pivot, candidates)

    def _overflow(self, remaining: int, edge: int, direction: int) -> int:
        """A conflict, if the block just placed at `edge` walls in a basin that cannot be filled."""
        floor, live = self._floor, self._sets.live
        reaching = remaining & live[edge]
        section = edge + direction
        rim = floor[section]
        while rim < floor[edge] and reaching & live[section]:
            section += direction
            if rim < floor[section] < self._sky:
                rim = floor[section]
                conflict = self._overload(remaining, min(edge, section), max(edge, section))
                if conflict:
                    return conflict
        self.work += abs(section - edge) // 2
        return 0

    def _overload(self, remaining: int, left: int, right: int) -> int:
        """A conflict, if the blocks that live in either section overfill the lower floor."""
        room = self._capacity - min(self._floor[left], self._floor[right])
        live, spans, sizes = self._sets.live, self._spans, self._sizes
        blocks = members(remaining & (live[left] | live[right]))
        self.work += 6 + 2 * len(blocks)
        changes = []
        for block in blocks:
            first, stop = spans[block]
            if first > left:
                changes.append((first, sizes[block]))
                continue
            room -= sizes[block]
            if stop <= right:
                changes.append((stop, -sizes[block]))
        for section, size in sorted(changes):
            room -= size
            if room < 0:
                self._failures[section] += 1
                return 1 << left | 1 << section | 1 << right
        return 0

    def _remember(self, key: _Key, remaining: int, conflict: int) -> None:
        first, stop = (conflict & -conflict).bit_length() - 1, conflict.bit_length()
        floors = [0 if height == self._sky else height for height in self._floor[first:stop]]
        self.work += (stop - first) // 4
        if any(height % 2 for height in floors):
            # Such a conflict holds only here, where the branches that fill those floors failed.
            return
        blocks = remaining & self._sets.touching(first, stop)
        nogoods = self._nogoods.setdefault(key, [])
        nogoods.append(_Nogood(first, stop, floors, blocks, self._capacity))
        del nogoods[:-_RECALLED]

    def _recall(self, key: _Key, remaining: int) -> int:
        for first, stop, floors, blocks, capacity in self._nogoods.get(key, ()):
            if (
                self._capacity <= capacity
                and remaining & blocks == blocks
                and all(map(ge, self._floor[first:stop], floors))
            ):
                return range_mask(first, stop)
        return 0
