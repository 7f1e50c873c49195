"""Discrete results, which may differ only where the operand's bound spans the decision."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate, exact
from twinfer_harness.values.bounds.functions import continuous
from twinfer_harness.values.estimate import Context, Error, Estimate


def floor(op: ops.Elementwise, context: Context, x: Estimate) -> Estimate:
    return _decided(np.floor, x.as_operand(context))


def fake_quantize(op: ops.Elementwise, context: Context, x: Estimate) -> Estimate:
    step, low, high = op.parameters
    scale = Estimate(np.asarray(step), verbatim=True)
    steps = continuous(ops.Elementwise(Function.DIV), context, x, scale)
    steps = continuous(ops.Elementwise(Function.CLAMP, (low - 1, high + 1)), context, steps)
    level = _decided(lambda at: np.minimum(np.maximum(np.rint(at), low), high), steps)
    return continuous(ops.Elementwise(Function.MUL), context, level, scale)


def cast(op: ops.Cast, context: Context, x: Estimate) -> Estimate:
    if x.value.dtype.kind != "f" and np.dtype(op.dtype).kind != "f":
        return integer_arithmetic(op, x)
    x = x.as_operand(context)
    result = _decided(lambda at: evaluate(op, [at])[0], x)
    if result.value.dtype.kind != "f":
        return result
    return replace(result, verbatim=x.verbatim).as_operand(context)


def integer_arithmetic(op: ops.Op, *operands: Estimate) -> Estimate:
    """Exact. Integers wrap, so nothing is known of a result whose operand is in doubt."""
    (value,) = exact(op, [x.value for x in operands])
    result = Estimate(value, verbatim=True)
    for x in operands:
        if x.error:
            doubt = np.broadcast_to(x.bound != 0, x.value.shape)
            if isinstance(op, ops.MaxPool):
                doubt = exact(op, [doubt.astype(np.uint8)])[0] > 0
            result = result.unbounded(doubt)
    return result


def _decided(decide: Callable[[Array], Array], x: Estimate) -> Estimate:
    """Apply a step function that is monotonic on either side of zero."""
    value = np.asarray(decide(x.value))
    if x.error is None:
        return Estimate(value)
    low, middle, high = x.extremes()
    if x.value.dtype.kind == "f":
        low, high = _float32_above(low), -_float32_above(-high)
    bound = np.zeros(value.shape)
    for end in (low, middle, high):
        there = decide(end)
        moved = (there != value) & (x.bound > 0) & ~np.isnan(x.value)
        bound = np.maximum(bound, np.where(moved, np.abs(there - value.astype(np.float64)), 0))
    return Estimate(value, Error.of(bound)).unbounded(~np.isfinite(x.bound))


def _float32_above(x: Array) -> Array:
    """The least float32 that is not below `x`: the device can hold nothing in between."""
    near = x.astype(np.float32)
    return np.where(near < x, np.nextafter(near, np.float32(np.inf)), near).astype(np.float64)
