"""Gluing blocks that fit together exactly into larger rectangles, to make a smaller problem.

A placement of the bundles is a placement of the blocks, but the best one may be lost.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from twinfer.placement.lifetimes import Span

_MAX_ROUNDS = 16
"""Each round costs a pass over the bundles, and may glue just one pair."""


class Bundle(NamedTuple):
    span: Span
    size: int
    members: list[tuple[int, int]]
    """Each block's position, and its offset within the bundle."""


def singles(spans: Sequence[Span], sizes: Sequence[int]) -> list[Bundle]:
    return [Bundle(span, size, [(i, 0)]) for i, (span, size) in enumerate(zip(spans, sizes))]


def glue(bundles: list[Bundle]) -> list[Bundle]:
    for _ in range(_MAX_ROUNDS):
        fewer = _chain(_stack(bundles))
        if len(fewer) == len(bundles):
            break
        bundles = fewer
    return bundles


def _stack(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Put bundles with the same lifetime on top of each other."""
    stacks: dict[Span, Bundle] = {}
    for span, size, members in bundles:
        _, height, stacked = stacks.get(span, Bundle(span, 0, []))
        stacked += [(i, height + offset) for i, offset in members]
        stacks[span] = Bundle(span, height + size, stacked)
    return list(stacks.values())


def _chain(bundles: Sequence[Bundle]) -> list[Bundle]:
    """Give each bundle the bytes of one of its size that dies just as it is born."""
    chains: defaultdict[tuple[int, int], list[Bundle]] = defaultdict(list)
    for (first, stop), size, members in sorted(bundles):
        dying = chains[first, size]
        (born, _), _, chained = dying.pop() if dying else Bundle((first, stop), size, [])
        chained += members
        chains[stop, size].append(Bundle((born, stop), size, chained))
    return [chain for ending in chains.values() for chain in ending]
