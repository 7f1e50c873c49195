"""Data movement: whatever is known of an element travels with it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array, DType, TensorType
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import cases
from twinfer_harness.diffs.values.estimate import Error, Estimate, OpenSum
from twinfer_harness.diffs.values.float32 import finite_part

MOVES: frozenset[type[ops.Op]] = frozenset(
    {
        ops.BatchToSpace,
        ops.Broadcast,
        ops.Concat,
        ops.DepthToSpace,
        ops.Pad,
        ops.Permute,
        ops.Reshape,
        ops.Slice,
        ops.Split,
        ops.Transpose,
    }
)

Rearrangement: TypeAlias = ops.Reshape | ops.Reorder
"""The moves that keep every element once, and so can be undone."""


def undone(op: Rearrangement, array: Array, before: TensorType) -> Array:
    if isinstance(op, ops.Reshape):
        return array.reshape(before.shape)
    return array.transpose(np.argsort(op.sources))


def only_moves(op: ops.Op, dtype: DType) -> bool:
    if isinstance(op, ops.Elementwise):
        return op.function is ops.Function.COPY
    if isinstance(op, ops.Resize):
        return op.interpolation is ops.Interpolation.NEAREST or not any(op.axes)
    if isinstance(op, ops.Cast):
        return bool(np.dtype(op.dtype) == dtype)
    return type(op) in MOVES


def move(op: ops.Op, *operands: Estimate) -> list[Estimate]:
    """The indices of a gather are taken as certain."""
    gathers = isinstance(op, ops.Gather | ops.GatherElements)
    parts, indices = (operands[:1], operands[1:]) if gathers else (operands, ())

    def carried(arrays: Sequence[Array | float], fill: float = 0) -> tuple[Array, ...]:
        """One array for each part, moved as the parts are, with `fill` for new elements."""
        full = [np.broadcast_to(a, x.value.shape) for a, x in zip(arrays, parts)]
        return exact(_filling(op, fill), [*full, *(x.value for x in indices)])

    constant = all(x.constant for x in operands)
    nonnegative = _fill(op) >= 0 and all(x.nonnegative for x in parts)
    results = [
        Estimate(value, verbatim=True, constant=constant, nonnegative=nonnegative)
        for value in exact(op, [x.value for x in operands])
    ]
    if not all(x.verbatim is True for x in parts):
        masks = carried([np.asarray(x.verbatim, np.float64) for x in parts], 1)
        results = [replace(y, verbatim=m > 0 if m.any() else False) for y, m in zip(results, masks)]
    if any(x.error for x in parts):
        bounds = carried([x.bound for x in parts])
        variances = carried([x.variance for x in parts])
        results = [replace(y, error=e) for y, e in zip(results, map(Error, bounds, variances))]
    if any(x.open_sum for x in parts):
        sums = [x.open_sum or OpenSum(finite_part(x.reach), 0.0, 0.0) for x in parts]
        moved = map(
            OpenSum,
            carried([s.magnitude for s in sums], float(finite_part(np.abs(_fill(op))))),
            carried([s.roundings for s in sums]),
            carried([s.underflows for s in sums]),
        )
        results = [replace(y, open_sum=s) for y, s in zip(results, moved)]
    if options := cases.aligned(parts):
        listed = zip(*(exact(op, [*each, *(x.value for x in indices)]) for each in options))
        results = [replace(y, cases=each) for y, each in zip(results, listed)]
    return results


def _fill(op: ops.Op) -> float:
    """The value of the elements that come from no operand."""
    if isinstance(op, ops.Pad):
        return op.value
    return (op.extrapolation or 0) if isinstance(op, ops.Resize) else 0


def _filling(op: ops.Op, fill: float) -> ops.Op:
    if isinstance(op, ops.Pad):
        return replace(op, value=fill)
    if isinstance(op, ops.Resize) and op.extrapolation is not None:
        return replace(op, extrapolation=fill)
    return ops.Elementwise(ops.Function.COPY) if isinstance(op, ops.Cast) else op
