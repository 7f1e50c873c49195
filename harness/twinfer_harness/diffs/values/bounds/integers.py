"""Integer arithmetic: exact, but for what an operand in doubt passes on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import cases
from twinfer_harness.diffs.values.estimate import Error, Estimate
from twinfer_harness.diffs.values.float32 import finite_part

_EXACT_IN_FLOAT64 = 2.0**53


def arithmetic(op: ops.Op, *operands: Estimate) -> Estimate:
    (value,) = exact(op, [x.value for x in operands])
    if not any(x.bound.any() for x in operands):
        return cases.certain(value)
    bounds = [np.broadcast_to(x.bound, x.value.shape) for x in operands]
    if (spread := _spread(op, operands, bounds)) is not None:
        limits = np.iinfo(value.dtype)
        wraps = (spread != 0) & ~((value - spread >= limits.min) & (value + spread <= limits.max))
        return Estimate(value, Error.of(spread)).unbounded(wraps)
    if value.dtype.kind != "b" and _is_monotonic(op, operands):
        ends = [exact(op, end)[0] for end in zip(*map(_ends, operands))]
        lost = [~(x.reach < _EXACT_IN_FLOAT64) & (b != 0) for x, b in zip(operands, bounds)]
        return cases.between(value, ends).unbounded(_reached(op, lost))
    return Estimate(value).unbounded(_reached(op, [bound != 0 for bound in bounds]))


def _spread(op: ops.Op, operands: Sequence[Estimate], bounds: Sequence[Array]) -> Array | None:
    """How far a sum or product may move. That holds whether or not the exact result wraps."""
    if isinstance(op, ops.Filter | ops.MatMul):
        a, b = operands[:2]
        plain, size = replace(op, zero_point=0), np.abs(a.value.astype(np.float64) - op.zero_point)
        spread = exact(plain, [bounds[0], b.reach, *bounds[2:]])[0]
        return spread + exact(plain, [size, bounds[1]])[0] if b.error else spread
    if isinstance(op, ops.CumSum) or (isinstance(op, ops.Reduce) and op.reduction is Reduction.SUM):
        return exact(op, bounds)[0]
    function = op.function if isinstance(op, ops.Elementwise) else None
    if function is Function.MUL:
        return np.asarray(bounds[0] * operands[1].reach + operands[0].reach * bounds[1])
    if function in (Function.ADD, Function.SUB, Function.NEG, Function.ABS):
        return np.asarray(sum(bounds))
    return bounds[0] if isinstance(op, ops.Cast) else None


def _is_monotonic(op: ops.Op, operands: Sequence[Estimate]) -> bool:
    """Whether the result is at its ends when all operands are lowest, and when all are highest."""
    first_alone = not any(x.bound.any() for x in operands[1:])
    if isinstance(op, ops.Rescale):
        raised = operands[0].reach * 2.0 ** operands[2].value.clip(0, 30)
        return first_alone and bool((raised < 2**31).all())
    if isinstance(op, ops.Elementwise):
        if op.function is Function.DIV:
            return first_alone and bool((operands[1].value != -1).all())
        return op.function in (Function.MIN, Function.MAX, Function.CLAMP)
    if isinstance(op, ops.Reduce):
        return op.reduction in (Reduction.MIN, Reduction.MAX)
    return isinstance(op, ops.MaxPool)


def _ends(x: Estimate) -> tuple[Array, Array]:
    """The reference's cast saturates. NumPy's leaves 2⁶³ to the CPU."""
    low, _, high = map(finite_part, x.extremes())
    cast = ops.Cast(x.value.dtype)
    return (
        np.where(x.bound == 0, x.value, exact(cast, [np.ceil(low)])[0]),
        np.where(x.bound == 0, x.value, exact(cast, [np.floor(high)])[0]),
    )


def _reached(op: ops.Op, masks: Sequence[Array]) -> Array:
    """The results that read an element under one of the operands' masks."""
    if isinstance(op, ops.Reduce):
        return np.asarray(masks[0].any(op.axes, keepdims=True))
    if isinstance(op, ops.MaxPool):
        return exact(op, [np.asarray(masks[0], np.uint8)])[0] > 0
    return np.asarray(sum(masks)) > 0
