"""Placing blocks one by one, each at the lowest offset that is free for its whole life."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence

from twinfer.placement.lifetimes import Span


def first_fit(spans: Sequence[Span], sizes: Sequence[int], order: Iterable[int]) -> list[int]:
    """The offset of each block, when they are placed in `order`."""
    occupancy = _Occupancy(max((stop for _, stop in spans), default=0))
    offsets = [0] * len(sizes)
    for i in order:
        if sizes[i]:
            offsets[i] = occupancy.take_lowest(spans[i], sizes[i])
    return offsets


def largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda i: -sizes[i])


class _Occupancy:
    """The bytes taken over time, as a segment tree over sections.

    Two lifetimes overlap if either holds the other's first section, so a node keeps the bytes of
    the blocks that live through all its sections, and of those that start in one. Adjacent byte
    ranges merge, which keeps a query short even when thousands of blocks are live together.
    """

    def __init__(self, sections: int) -> None:
        self._leaves = sections
        self._living: list[list[int]] = [[] for _ in range(2 * sections)]
        self._starting: list[list[int]] = [[] for _ in range(2 * sections)]

    def take_lowest(self, span: Span, size: int) -> int:
        cover, ancestors = list(self._cover(span)), list(self._ancestors(span[0]))
        taken = [self._living[node] for node in ancestors]
        taken += [self._starting[node] for node in cover]
        offset = _lowest_gap([edges for edges in taken if edges], size)
        for node in cover:
            _add_range(self._living[node], offset, offset + size)
        for node in ancestors:
            _add_range(self._starting[node], offset, offset + size)
        return offset

    def _ancestors(self, section: int) -> Iterator[int]:
        node = section + self._leaves
        while node:
            yield node
            node //= 2

    def _cover(self, span: Span) -> Iterator[int]:
        left, right = span[0] + self._leaves, span[1] + self._leaves
        while left < right:
            if left % 2:
                yield left
            if right % 2:
                yield right - 1
            left, right = (left + 1) // 2, right // 2


def _add_range(edges: list[int], low: int, high: int) -> None:
    """Unite [low, high) with a set of ranges, stored as its ascending edges."""
    left, right = bisect_left(edges, low), bisect_right(edges, high)
    # An end that falls at an odd position lies within a range, and adds no edge.
    edges[left:right] = [end for end, at in ((low, left), (high, right)) if at % 2 == 0]


def _lowest_gap(taken: Sequence[list[int]], size: int) -> int:
    offset, previous = 0, -1
    while offset != previous:
        previous = offset
        for edges in taken:
            at = bisect_right(edges, offset) // 2 * 2
            while at < len(edges) and edges[at] < offset + size:
                offset = edges[at + 1]
                at += 2
    return offset
