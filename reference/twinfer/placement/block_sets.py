"""Sets of blocks as bit masks, so that the search asks about lifetimes without a loop."""

from collections.abc import Sequence
from itertools import accumulate
from operator import or_

from twinfer.placement.lifetimes import Span


class BlockSets:
    """The blocks of each section. Section 0 must be empty, and an empty one is added last."""

    def __init__(self, spans: Sequence[Span], sizes: Sequence[int]) -> None:
        sections = max(stop for _, stop in spans) + 1
        born, dead, change = [0] * (sections + 1), [0] * (sections + 1), [0] * (sections + 1)
        for i, ((first, stop), size) in enumerate(zip(spans, sizes)):
            born[first] |= 1 << i
            dead[stop] |= 1 << i
            change[first] += size
            change[stop] -= size
        self._born_from: list[int] = list(accumulate(reversed(born), or_))[::-1]
        self._dead_by: list[int] = list(accumulate(dead, or_))
        self.everything = self._born_from[0]
        self.live = [self.touching(s, s + 1) for s in range(sections)]
        """The blocks that live in each section."""
        self.crossing = [self.touching(s, s) for s in range(sections)]
        """The blocks that live both in each section and in the one before."""
        self.load = list(accumulate(change[:sections]))
        """The bytes that live in each section."""

    def inside(self, first: int, stop: int) -> int:
        return self._born_from[first] & self._dead_by[stop]

    def touching(self, first: int, stop: int) -> int:
        return self.everything ^ (self._born_from[stop] | self._dead_by[first])


def members(mask: int) -> list[int]:
    found = []
    while mask:
        i = mask.bit_length() - 1
        found.append(i)
        mask ^= 1 << i
    return found


def range_mask(first: int, stop: int) -> int:
    return (1 << stop) - (1 << first)
