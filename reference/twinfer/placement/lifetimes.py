"""Lifetimes reduced to what matters for placement: which blocks are live together."""

from collections.abc import Sequence

from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBlock

Span = tuple[int, int]
"""A half-open range, of sections or of bytes."""


def check_blocks(blocks: Sequence[MemBlock]) -> None:
    for block in blocks:
        if block.mem_size < 0:
            raise ArgumentError(f"block {block.index} has a negative size, {block.mem_size}")
        if block.end_of_life < block.start_of_life:
            raise ArgumentError(
                f"block {block.index} ends at step {block.end_of_life}, "
                f"before it starts at step {block.start_of_life}"
            )


def section_spans(blocks: Sequence[MemBlock]) -> list[Span]:
    """Each block's lifetime in sections, the fewest steps that keep every overlap.

    A section is a maximal set of blocks that are live together: one closes at the first death
    that follows a birth.
    """
    births = [(block.start_of_life, False, i) for i, block in enumerate(blocks)]
    deaths = [(block.end_of_life, True, i) for i, block in enumerate(blocks)]
    first, stop = [0] * len(blocks), [0] * len(blocks)
    closed, growing = 0, False
    for _, dies, i in sorted(births + deaths):
        if dies:
            if growing:
                closed += 1
            stop[i] = closed
        else:
            first[i] = closed
        growing = not dies
    return list(zip(first, stop))
