"""Choices of elements, by a condition, a rank or an index that may be in doubt."""

from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import cases, movement
from twinfer_harness.diffs.values.bounds.discrete import held_extremes
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate


def where(op: ops.Elementwise, context: Context, *operands: Estimate) -> Estimate:
    condition, a, b = (x.as_result(context) for x in operands)
    result = _chosen(condition.value, a, b)
    if not condition.bound.any():
        return result
    doubt = np.asarray(condition.bound != 0)
    result = cases.either(result, [_chosen(condition.value ^ doubt, a, b)], doubt)
    return result.unbounded(~np.isfinite(condition.bound))


def gather(
    op: ops.Gather | ops.GatherElements, context: Context, x: Estimate, indices: Estimate
) -> Estimate:
    def taken(at: Array) -> Estimate:
        return movement.move(op, x, cases.certain(at))[0]

    if not indices.bound.any():
        return movement.move(op, x, indices)[0]
    x = x.as_result(context)
    doubt = np.broadcast_to(indices.bound != 0, indices.value.shape)
    if isinstance(op, ops.Gather):
        doubt = doubt.reshape(doubt.shape + (1,) * (x.value.ndim - op.axis - 1))
    if not indices.cases:
        return taken(indices.value).unbounded(doubt)
    return cases.either(taken(indices.value), list(map(taken, indices.cases)), doubt)


def top_indices(op: ops.TopIndices, context: Context, x: Estimate) -> Estimate:
    """An element may take a rank if its range meets the range of the value at that rank."""
    x = x.as_operand(context)
    (value,) = exact(op, [x.value])
    if not (x.bound.any() and value.size):
        return cases.certain(value)

    def rows(array: Array) -> Array:
        full = np.moveaxis(np.broadcast_to(array, x.value.shape), op.axis, -1)
        return full.reshape(-1, full.shape[-1])

    low, _, high = (rows(np.where(np.isnan(end), np.inf, end)) for end in held_extremes(x))
    if op.largest:
        low, high = -high, -low
    least, most, inexact = np.sort(low), np.sort(high), low < high
    nominal = np.moveaxis(value, op.axis, -1)
    slots = min(cases.MOST, low.shape[1])
    options = np.repeat(nominal.reshape(1, -1, op.count), slots, axis=0)
    lost = np.repeat(rows(~np.isfinite(x.bound)).any(axis=1, keepdims=True), op.count, axis=1)
    for rank in range(op.count):
        rivals = (high >= least[:, rank, None]) & (low <= most[:, rank, None])
        counts = rivals.sum(axis=1)
        (unsure,) = np.nonzero((counts > 1) & (rivals & inexact).any(axis=1))
        first = np.argsort(~rivals[unsure], axis=1, stable=True)[:, :slots]
        options[:, unsure, rank] = np.where(
            np.arange(slots) < counts[unsure, None], first, first[:, :1]
        ).T
        lost[unsure, rank] |= counts[unsure] > slots

    def shaped(array: Array) -> Array:
        return np.moveaxis(array.reshape(nominal.shape), -1, op.axis)

    return cases.one_of(value, list(map(shaped, options))).unbounded(shaped(lost))


def _chosen(condition: Array, a: Estimate, b: Estimate) -> Estimate:
    result = Estimate(
        np.where(condition, a.value, b.value),
        verbatim=(a.verbatim is True and b.verbatim is True)
        or np.where(condition, a.verbatim, b.verbatim),
        nonnegative=a.nonnegative and b.nonnegative,
        cases=tuple(np.where(condition, *pair) for pair in cases.aligned([a, b])),
    )
    if not (a.error or b.error):
        return result
    variance = np.where(condition, a.variance, b.variance)
    return replace(result, error=Error(np.where(condition, a.bound, b.bound), variance))
