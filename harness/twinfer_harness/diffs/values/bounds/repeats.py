"""Finds the sums whose roundings are not independent.

Adding a term to an accumulator makes an error that depends only on where the term lies between
two of the accumulator's steps. So terms that are equal to within one step all err the same way,
and the error grows with their count, not with its square root.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinfer.graph.types import Array, Shape
from twinfer_harness.diffs.values.estimate import Error, Estimate
from twinfer_harness.diffs.values.float32 import U, finite_part

Terms = Callable[[tuple[Array, ...]], Array]
"""From the coordinates of some sums, one array for each axis, to their terms as [sums, terms]."""

_BUDGET = 2**23
"""The most terms examined for one operator."""
_BATCH = 2**19
_NEIGHBOURHOOD = 8
_CROWDING = 1.5


def repeating(terms: Terms, shape: Shape, count: int) -> Array:
    """A mask of the sums, of about `count` terms each, to keep out of the RMS test.

    A large tensor is sampled. If enough of the sample repeats to sway the test, then only the
    rest of the sample stays in it.
    """
    size, count = math.prod(shape), max(count, 1)
    if not shape or not size:
        return np.zeros(shape, bool)
    chosen = np.random.default_rng(0).permutation(size)[: max(_BUDGET // count, 1)]
    batches = np.array_split(chosen, min(math.ceil(len(chosen) * count / _BATCH), len(chosen)))
    found = np.concatenate([_crowded(terms(np.unravel_index(at, shape))) for at in batches])
    mask = np.full(size, found.mean() * count > 1)
    mask[chosen] = found
    return mask.reshape(shape)


def with_shared_errors(x: Estimate, count: int) -> Estimate:
    """`x` as the operand of sums of `count` terms, where equal elements carry the same error."""
    if x.error is None:
        return x
    _, group, sizes = np.unique(x.value.astype(np.float32), return_inverse=True, return_counts=True)
    variance = np.where(np.isnan(x.error.variance), np.square(x.bound), x.error.variance)
    twins = np.minimum(sizes[group].reshape(x.value.shape), count)
    return replace(x, error=Error(x.bound, variance * twins))


def _crowded(terms: Array) -> Array:
    """Whether each row's non-zero terms gather at a few values.

    Terms are binned by the accumulator's step. In a long sum many share a bin by chance, which
    is harmless, so the crowding that their neighbourhood explains is deducted.
    """
    terms = finite_part(terms.astype(np.float64, copy=False))
    step = U * np.abs(terms).sum(axis=1, keepdims=True)
    bins = np.sort(np.where(terms == 0, np.nan, np.floor(terms / step)), axis=1)
    excess = _equal_pairs(bins) - _equal_pairs(np.floor(bins / _NEIGHBOURHOOD)) / _NEIGHBOURHOOD
    return np.asarray(excess > _CROWDING * np.count_nonzero(terms, axis=1))


def _equal_pairs(rows: Array) -> Array:
    """For each sorted row, the sum of the squared lengths of its runs, leaving out NaN."""
    position = np.arange(rows.shape[1])
    starts = np.where(np.diff(rows, axis=1, prepend=np.nan) != 0, position, 0)
    rank = position - np.maximum.accumulate(starts, axis=1)
    return np.asarray(np.sum(2 * rank + 1, axis=1, where=~np.isnan(rows)))
