"""The placement strategies that need no search. Given no blocks, each returns no bins."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy
from twinfer.placement.first_fit import first_fit, largest_first
from twinfer.placement.lifetimes import check_blocks, section_spans


class ConstantMemoryStrategy(MemoryStrategy):
    """A bin for each block: no memory is reused."""

    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        check_blocks(blocks)
        return [make_bin([block], [0]) for block in blocks]


class SingleAxisPriorityList(MemoryStrategy):
    """Largest first, each block at offset 0 of the first bin that is free for its whole life."""

    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        check_blocks(blocks)
        order = largest_first([block.mem_size for block in blocks])
        bin_numbers = first_fit(section_spans(blocks), [1] * len(blocks), order)
        bins: defaultdict[int, list[MemBlock]] = defaultdict(list)
        for i in order:
            bins[bin_numbers[i]].append(blocks[i])
        return [make_bin(members, [0] * len(members)) for members in bins.values()]


class GreedyOffsetStrategy(MemoryStrategy):
    """One bin: largest first, each block at the lowest offset that is free for its whole life."""

    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        check_blocks(blocks)
        sizes = [block.mem_size for block in blocks]
        offsets = first_fit(section_spans(blocks), sizes, largest_first(sizes))
        return [make_bin(blocks, offsets)] if blocks else []


def make_bin(blocks: Sequence[MemBlock], offsets: Sequence[int]) -> MemBin:
    """The smallest bin that holds `blocks`, in their order, at `offsets`."""
    placed = [replace(block, offset=offset) for block, offset in zip(blocks, offsets)]
    return MemBin(placed, max(block.offset + block.mem_size for block in placed))
