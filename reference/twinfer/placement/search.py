"""The placement strategy that searches for the smallest arena."""

import heapq
from collections.abc import Sequence

from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy, min_possible_memory
from twinfer.placement.lifetimes import section_spans
from twinfer.placement.packer import Packer
from twinfer.placement.parts import split
from twinfer.placement.strategies import GreedyOffsetStrategy, make_bin

DEFAULT_EFFORT = 400_000
"""Cheap enough for every model load: a tenth of a second or so, if it is all spent."""

THOROUGH_EFFORT = 36_000_000
"""For hard instances: about ten seconds, if it is all spent."""


class SearchStrategy(MemoryStrategy):
    """One bin, never larger than `GreedyOffsetStrategy`'s, and usually at the lower bound.

    `effort` limits the search in units of work, not time, so a plan is the same on every machine.
    The search ends early when it knows that no smaller plan exists.
    """

    def __init__(self, effort: int = DEFAULT_EFFORT) -> None:
        if effort < 0:
            raise ArgumentError(f"the effort must be 0 or more, not {effort}")
        self.effort = effort

    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        greedy = GreedyOffsetStrategy().optimize(blocks)
        bound = min_possible_memory(blocks)
        if not greedy or greedy[0].mem_size == bound:
            return greedy
        searched = make_bin(blocks, _search(blocks, bound, self.effort))
        return [searched] if searched.mem_size < greedy[0].mem_size else greedy


def _search(blocks: Sequence[MemBlock], bound: int, effort: int) -> list[int]:
    """Keep lowering whichever part is the tallest, until it is at the bound or effort runs out."""
    parts = split(section_spans(blocks), [block.mem_size for block in blocks])
    packers = [Packer([blocks[i] for i in part.members], part.base) for part in parts]
    tallest = [(-packer.top, number) for number, packer in enumerate(packers)]
    heapq.heapify(tallest)
    while effort > 0 and -tallest[0][0] > bound:
        number = tallest[0][1]
        packer = packers[number]
        effort -= packer.improve(bound, effort)
        bound = max(bound, packer.lowest_top)
        heapq.heapreplace(tallest, (-packer.top, number))
    offsets = [0] * len(blocks)
    for part, packer in zip(parts, packers):
        for i, offset in zip(part.members, packer.offsets()):
            offsets[i] = offset
    return offsets
