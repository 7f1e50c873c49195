"""Discrete results, which may differ only where the operand's bound spans the decision."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate, exact
from twinfer_harness.diffs.values.bounds import cases, integers
from twinfer_harness.diffs.values.bounds.functions import continuous
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate


def to_whole(op: ops.Elementwise, context: Context, x: Estimate) -> Estimate:
    return _decided(lambda at: exact(op, [at])[0], x.as_operand(context))


def round_float(op: ops.Elementwise, context: Context, x: Estimate) -> Estimate:
    def rounded(at: Array) -> Array:
        return exact(op, [at])[0].astype(np.float32).astype(np.float64)

    return _decided(rounded, x.as_operand(context), whole=False).as_operand(context)


def fake_quantize(op: ops.Elementwise, context: Context, x: Estimate) -> Estimate:
    step, low, high = op.parameters
    scale = Estimate(np.asarray(step), verbatim=True)
    steps = continuous(ops.Elementwise(Function.DIV), context, x, scale)
    steps = continuous(ops.Elementwise(Function.CLAMP, (low - 1, high + 1)), context, steps)
    level = _decided(lambda at: np.minimum(np.maximum(np.rint(at), low), high), steps)
    return continuous(ops.Elementwise(Function.MUL), context, level, scale)


def cast(op: ops.Cast, context: Context, x: Estimate) -> Estimate:
    kind = np.dtype(op.dtype).kind
    if x.value.dtype.kind != "f" and kind in "iu":
        return integers.arithmetic(op, x)
    x = x.as_operand(context)
    result = _decided(lambda at: evaluate(op, [at])[0], x, whole=kind != "f")
    return replace(result, verbatim=x.verbatim).as_operand(context) if kind == "f" else result


def comparison(op: ops.Elementwise, context: Context, a: Estimate, b: Estimate) -> Estimate:
    itself = a is b
    a, b = a.as_operand(context), b.as_operand(context)
    (value,) = exact(op, [a.value, b.value])
    if not (a.error or b.error):
        return cases.certain(value)
    (a_low, _, a_high), (b_low, _, b_high) = held_extremes(a), held_extremes(b)
    if op.function is Function.EQUAL:
        doubt = (a_low <= b_high) & (b_low <= a_high) & ((a_low < a_high) | (b_low < b_high))
    else:
        doubt = exact(op, [a_low, b_high])[0] != exact(op, [a_high, b_low])[0]
    result = cases.certain(value) if itself else cases.one_of(value, [value ^ doubt])
    return result.unbounded(~np.isfinite(a.bound + b.bound))


def remainder(op: ops.Elementwise, context: Context, a: Estimate, b: Estimate) -> Estimate:
    """a − q × b is exact, but jumps by b wherever the whole number q changes."""
    a, b = a.as_operand(context), b.as_operand(context)
    (value,) = exact(op, [a.value, b.value])
    if not (a.error or b.error):
        return Estimate(value)
    size, least = np.abs(value), np.abs(b.value) - b.bound
    quotient = np.floor(np.abs(np.divide(a.value, b.value, dtype=np.float64)))
    drift = a.bound + np.where(b.bound > 0, quotient * b.bound, 0)
    jumps = (drift > 0) & ((size + drift >= least) | ((size < drift) & (quotient > 0)))
    bound = np.where(np.isnan(value), 0, np.where(jumps, size + b.reach, drift))
    unknown = ((b.bound > 0) & (least <= 0)) | ~np.isfinite(a.bound + b.bound)
    return Estimate(value, Error.of(bound)).unbounded(unknown)


def held_extremes(x: Estimate) -> tuple[Array, Array, Array]:
    """`x.extremes()`, drawn in to values that a device can hold."""
    low, middle, high = x.extremes()
    if x.value.dtype.kind != "f":
        return np.ceil(low), middle, np.floor(high)
    sure = x.bound == 0
    low = np.where(sure, low, _float32_above(low))
    high = np.where(sure, high, -_float32_above(-high))
    return low, np.where((low < 0) & (high > 0), 0, low), high


def _decided(decide: Callable[[Array], Array], x: Estimate, whole: bool = True) -> Estimate:
    """Apply a step function that is monotonic on either side of zero."""
    value = np.asarray(decide(x.value))
    if x.error is None:
        return cases.certain(value)
    movable = (x.bound > 0) & ~np.isnan(x.value)
    ends = [np.where(movable, decide(end), value) for end in held_extremes(x)]
    if whole:
        result = cases.between(value, ends)
    else:
        result = Estimate(value, Error.of(cases.distance(np.stack(ends), value).max(axis=0)))
    return result.unbounded(~np.isfinite(x.bound))


def _float32_above(x: Array) -> Array:
    """The least float32 that is not below `x`: the device can hold nothing in between."""
    near = x.astype(np.float32)
    return np.where(near < x, np.nextafter(near, np.float32(np.inf)), near).astype(np.float64)
