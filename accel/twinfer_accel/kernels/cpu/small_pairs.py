"""Splits weights so that AVX2's multiply-add of bytes cannot saturate.

It adds two neighbouring products in 16 bits. Whatever the unsigned factors are, that is exact if
two weights of one sign add up to at most 128. Most do. What the others have too much of is taken
out, and multiplied afterwards as further words.
"""

from dataclasses import dataclass

import numpy as np

from twinfer.graph.types import Array

_PAIR = 128
_SHARES = (16, 3)
"""There is room for a further word to this many. With more, 16-bit factors are faster.

It comes in so few sizes that layers of one shape mostly keep one kernel.
"""


@dataclass(frozen=True)
class Split:
    words: Array
    """[panels, words, columns, 4], of which no pair is too large."""
    excess: Array
    """[further words, columns, 4], likewise."""
    places: Array
    """For each further word, the word of a row that it multiplies."""
    firsts: Array
    """Where each panel's further words start, and where the last one's stop."""


def split(weights: Array) -> Split | None:
    """`weights` are int16, laid out as `Split.words`. None if too many pairs are too large."""
    panels, length, *shape = weights.shape
    rest = weights.reshape(-1, *shape)
    words = _held(rest)
    rest, numbers = rest - words, np.arange(len(rest))
    rooms = [len(words) // share + 1 for share in _SHARES]
    excess, owners = np.zeros((0, *shape), np.int8), numbers[:0]
    while (are_left := rest.any(axis=(1, 2))).any():
        rest, numbers = rest[are_left], numbers[are_left]
        if len(owners) + len(numbers) > rooms[-1]:
            return None
        part = _held(rest)
        rest -= part
        excess, owners = np.concatenate([excess, part]), np.concatenate([owners, numbers])
    order = np.argsort(owners, kind="stable")
    spare = min(room for room in rooms if room >= len(order)) - len(order)
    return Split(
        words.reshape(weights.shape),
        np.pad(excess[order], ((0, spare), (0, 0), (0, 0))),
        np.pad(owners[order] % length, (0, spare)).astype(np.int32),
        np.searchsorted(owners[order], np.arange(panels + 1) * length).astype(np.int32),
    )


def _held(weights: Array) -> Array:
    """As much of each pair as is safe, in signed bytes."""
    held = weights.clip(-_PAIR, _PAIR - 1)
    first, second = held.reshape(-1, 2).T
    second.clip(-_PAIR - np.minimum(first, 0), _PAIR - np.maximum(first, 0), out=second)
    return held.astype(np.int8)
