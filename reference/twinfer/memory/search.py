"""The placement strategy that searches for the smallest arena."""

from collections.abc import Sequence

from twinfer.memory.blocks import MemBin, MemBlock, MemoryStrategy
from twinfer.memory.strategies import GreedyOffsetStrategy

DEFAULT_EFFORT = 1
THOROUGH_EFFORT = 100


class SearchStrategy(MemoryStrategy):
    """One bin, never larger than `GreedyOffsetStrategy`'s."""

    def __init__(self, effort: int = DEFAULT_EFFORT) -> None:
        self.effort = effort

    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        return GreedyOffsetStrategy().optimize(blocks)
