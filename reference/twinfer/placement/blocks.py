"""What a placement strategy takes and returns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

ALIGNMENT = 64
"""Planned sizes and offsets are multiples of this many bytes, on every backend."""


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class MemBlock:
    """`mem_size` bytes, live from step `start_of_life` to step `end_of_life`, both inclusive."""

    start_of_life: int
    end_of_life: int
    mem_size: int
    offset: int = 0
    index: int = 0


@dataclass(frozen=True)
class MemBin:
    """One buffer, and the blocks placed in it."""

    mem_blocks: Sequence[MemBlock]
    mem_size: int


class MemoryStrategy(ABC):
    @abstractmethod
    def optimize(self, blocks: Sequence[MemBlock]) -> list[MemBin]:
        """Place every block. Offsets are sums of block sizes, so aligned sizes stay aligned."""


def min_possible_memory(blocks: Iterable[MemBlock]) -> int:
    """The most bytes that are live at one step: no placement needs fewer."""
    change: Counter[int] = Counter()
    for block in blocks:
        change[block.start_of_life] += block.mem_size
        change[block.end_of_life + 1] -= block.mem_size
    return max(accumulate(change[step] for step in sorted(change)), default=0)
