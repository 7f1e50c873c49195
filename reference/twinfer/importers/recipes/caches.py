"""Caches of shape [batch, heads, length, channels], in which each row has a length of its own."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.lengths import has_length
from twinfer.graph.ops.base import require
from twinfer.importers.lengths.formulas import Append
from twinfer.importers.recipes.indexing import counting
from twinfer.importers.recipes.movement import cut, pad, unsqueeze
from twinfer.importers.value import Value


def appended(past: Value | None, new: Value, starts: Value | None, length: int) -> Value:
    """Each row of `past` up to its start, then `new`, then zeros. By default all start at 0."""
    if past is None or starts is None:
        return _lengthened(new, length)
    fits = past.rank == 4 and past.shape[:2] == new.shape[:2] and past.shape[3] == new.shape[3]
    require(fits, f"the cache {list(past.shape)} does not fit {list(new.shape)}")
    if has_length((*past.shape, *new.shape, length)):
        return past.apply(Append(length), new, starts)
    return written(past, new, starts, starts + new.shape[2], length)


def written(past: Value, new: Value, starts: Value, ends: Value, length: int) -> Value:
    """`past` before each row's start, `new` from there to its end, and zeros up to `length`."""
    batch, heads, tokens, channels = new.shape
    at = counting(starts, (batch, length), 1)
    if tokens != 1:
        own = (at - unsqueeze(starts, [1])).clamp(0, tokens - 1)
        rows = new.swap_axes(1, 2).reshape((batch * tokens, heads, channels))
        firsts = own.constant(np.arange(batch)[:, None] * tokens)
        new = rows.apply(ops.Gather(0), own + firsts).swap_axes(1, 2)

    def is_before(limits: Value) -> Value:
        return (at < unsqueeze(limits, [1])).reshape((batch, 1, length, 1))

    return is_before(starts).where(_lengthened(past, length), is_before(ends).where(new, 0))


def _lengthened(x: Value, length: int) -> Value:
    return pad(
        cut(x, {2: slice(length)}), ((0, 0), (0, 0), (0, max(length - x.shape[2], 0)), (0, 0))
    )
