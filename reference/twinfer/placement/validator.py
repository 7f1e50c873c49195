"""The judge of placements. It shares no code with the strategies that it judges."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from twinfer.errors import PlanError
from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy


class StrategyValidator(MemoryStrategy):
    """Runs another strategy and raises `PlanError` if its plan is invalid."""

    def __init__(self, strategy: MemoryStrategy) -> None:
        self.strategy = strategy

    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        bins = self.strategy.optimize(list(blocks))
        validate(blocks, bins)
        return bins


def validate(blocks: Sequence[MemBlock], bins: Sequence[MemBin]) -> None:
    """Raise `PlanError` unless `bins` place each block once, unaltered, in bounds and apart."""
    _check_same_blocks(blocks, [block for mem_bin in bins for block in mem_bin.mem_blocks])
    for number, mem_bin in enumerate(bins):
        _check_bounds(number, mem_bin)
        _check_overlaps(number, mem_bin)


def _check_same_blocks(given: Sequence[MemBlock], placed: Sequence[MemBlock]) -> None:
    wanted = Counter(replace(block, offset=0) for block in given)
    found = Counter(replace(block, offset=0) for block in placed)
    missing, surplus = wanted - found, found - wanted
    for block in surplus:
        if block in wanted:
            raise PlanError(f"{_name(block)} is placed {found[block]} times")
        for original in missing:
            if original.index == block.index:
                raise PlanError(f"{_name(original)} was altered to {_name(block)}")
        raise PlanError(f"{_name(block)} is placed, but is not one of the blocks given")
    for block in missing:
        raise PlanError(f"{_name(block)} is not placed in any bin")


def _check_bounds(number: int, mem_bin: MemBin) -> None:
    if mem_bin.mem_size < 0:
        raise PlanError(f"bin {number} has a negative size, {mem_bin.mem_size}")
    for block in mem_bin.mem_blocks:
        if block.mem_size < 0 or block.end_of_life < block.start_of_life:
            raise PlanError(f"{_name(block)} has a negative size or a reversed lifetime")
        if not 0 <= block.offset <= mem_bin.mem_size - block.mem_size:
            raise PlanError(
                f"{_name(block)} at offset {block.offset} lies outside "
                f"bin {number}, which has {mem_bin.mem_size} bytes"
            )


def _check_overlaps(number: int, mem_bin: MemBin) -> None:
    """Sweep over time. Live blocks stay sorted by offset, so only neighbours can collide."""
    blocks = [block for block in mem_bin.mem_blocks if block.mem_size]
    births = [(block.start_of_life, False, block) for block in blocks]
    deaths = [(block.end_of_life, True, block) for block in blocks]
    live: list[MemBlock] = []
    for step, dies, block in sorted(births + deaths, key=lambda event: event[:2]):
        at = bisect_left(live, block.offset, key=lambda other: other.offset)
        if dies:
            del live[at]
            continue
        for other in live[max(at - 1, 0) : at + 1]:
            low = max(block.offset, other.offset)
            high = min(block.offset + block.mem_size, other.offset + other.mem_size)
            if low < high:
                raise PlanError(
                    f"{_name(other)} and {_name(block)} share bytes [{low}, {high}) "
                    f"of bin {number} at step {step}"
                )
        live.insert(at, block)


def _name(block: MemBlock) -> str:
    return (
        f"block {block.index} ({block.mem_size} bytes, "
        f"steps {block.start_of_life} to {block.end_of_life})"
    )
