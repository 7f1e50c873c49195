"""Splitting a placement problem into parts that can be solved apart, at no loss."""

from collections.abc import Sequence
from dataclasses import dataclass

from twinfer.placement.lifetimes import Span

_MAX_NESTING = 8
"""Each level costs a pass over the blocks, and lifetimes can nest as deep as they are many."""


@dataclass(frozen=True)
class Part:
    """Blocks, by position, that have all bytes from `base` upwards to themselves while live."""

    members: list[int]
    base: int


def split(spans: Sequence[Span], sizes: Sequence[int]) -> list[Part]:
    """Cut time wherever no block lives across, which may need long-lived blocks out of the way.

    A block that lives as long as its whole part can go to the bottom, as a part of its own:
    whatever lay under it moves up by its size. Empty blocks are in no part.
    """
    by_birth = sorted((i for i, size in enumerate(sizes) if size), key=spans.__getitem__)
    parts, pending = [], [Part(by_birth, 0)]
    for _ in range(_MAX_NESTING):
        runs = [(run, part.base) for part in pending for run in _runs(part.members, spans)]
        pending = []
        for run, base in runs:
            whole = spans[run[0]][0], max(spans[i][1] for i in run)
            rest = [i for i in run if spans[i] != whole]
            for i in run:
                if spans[i] == whole:
                    parts.append(Part([i], base))
                    base += sizes[i]
            if len(rest) == len(run):
                parts.append(Part(rest, base))
            elif rest:
                pending.append(Part(rest, base))
    return parts + pending


def _runs(by_birth: Sequence[int], spans: Sequence[Span]) -> list[list[int]]:
    runs: list[list[int]] = []
    reach = 0
    for i in by_birth:
        first, stop = spans[i]
        if first >= reach:
            runs.append([])
        runs[-1].append(i)
        reach = max(reach, stop)
    return runs
