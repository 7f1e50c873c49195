"""Batch normalisation, normalisation over axes, and softmax."""

import functools
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import affine, movement, repeats
from twinfer_harness.diffs.values.bounds.functions import continuous
from twinfer_harness.diffs.values.bounds.reduction import reduce, terms_along
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, OpenSum
from twinfer_harness.diffs.values.float32 import SMALL, U, finite_part, largest
from twinfer_harness.diffs.values.independence import effective_count

_SCALE_ROUNDINGS = 5
"""Working out s and applying it. With the addition of the shift, that makes c = 6."""
_EXP_ERROR = 6 * U
"""3 ULP, relative to the result."""


def batch_norm(op: ops.BatchNorm, context: Context, x: Estimate, *vectors: Estimate) -> Estimate:
    along_axis = ops.Reshape((x.value.shape[op.axis],) + (1,) * (x.value.ndim - op.axis - 1))
    statistics = [movement.move(along_axis, vector)[0] for vector in vectors]
    gamma, beta, mean, variance = (vector.value for vector in statistics)
    scale = gamma / np.sqrt(variance + op.epsilon)
    if not (all(map(affine.is_foldable, statistics)) and largest(np.abs(scale)) < 1 / SMALL):
        return _unfolded_batch_norm(op, context, x, *statistics)
    magnitude = np.abs(scale * mean) + np.abs(beta)
    folded = affine.Affine(_SCALE_ROUNDINGS, scale, beta - scale * mean, magnitude)
    # On its own, x × s + t is a sum of one product and a bias.
    return affine.fold(x, folded, context, at_least=2)


def _apply(context: Context, function: Function, *operands: Estimate) -> Estimate:
    return continuous(ops.Elementwise(function), context, *operands)


def _unfolded_batch_norm(op: ops.BatchNorm, context: Context, *operands: Estimate) -> Estimate:
    """The device works out s itself, then (x − mean) × s + β or x × s + t."""
    apply = functools.partial(_apply, context)
    x, gamma, beta, mean, variance = (operand.as_operand(context) for operand in operands)
    epsilon = Estimate(np.asarray(op.epsilon), Error.of(np.asarray(U * abs(op.epsilon))))
    root = apply(Function.SQRT, apply(Function.ADD, variance, epsilon))
    scale = apply(Function.DIV, gamma, root)
    y = apply(Function.ADD, apply(Function.MUL, apply(Function.SUB, x, mean), scale), beta)
    magnitude = finite_part((x.reach + mean.reach) * scale.reach + beta.reach)
    return replace(y, open_sum=OpenSum(magnitude, roundings=3, underflows=3))


def normalize(op: ops.Normalize, context: Context, x: Estimate) -> Estimate:
    """The definition, step by step. A root and a division also cover a reciprocal root."""
    apply = functools.partial(_apply, context)
    x, mean = x.as_operand(context), ops.Reduce(ops.Reduction.MEAN, op.axes)
    centred = apply(Function.SUB, x, reduce(mean, context, x)).as_operand(context)
    variance = reduce(mean, context, apply(Function.MUL, centred, centred))
    # ε is rounded to float32, and then added.
    variance = affine.fold(variance, affine.Affine(2, shift=np.asarray(op.epsilon)), context)
    result = apply(Function.DIV, centred, apply(Function.SQRT, variance))
    # Whether the squares of finite elements overflow depends on how wide a backend holds them.
    overflows = ~np.isfinite(variance.as_operand(context).value)
    result = result.unbounded(overflows & np.isfinite(x.value).all(op.axes, keepdims=True))
    # A whole row shares the errors of its two means.
    return replace(result, draws=effective_count(variance.value)) if context.retest else result


def softmax(op: ops.Softmax, context: Context, x: Estimate) -> Estimate:
    """exp(x − max), divided by the sum or multiplied by its reciprocal. All errors are relative."""

    def total(array: Array) -> Array:
        return np.asarray(array.sum(op.axis, keepdims=True))

    x = x.as_operand(context)
    (value,) = exact(op, [x.value])
    count, p = value.shape[op.axis], finite_part(value)
    bound = np.broadcast_to(finite_part(x.bound), p.shape)
    gap = x.value.max(op.axis, keepdims=True, initial=-np.inf).astype(np.float64) - x.value
    # A masked logit has a wide bound, but cannot be the maximum.
    contends = gap <= bound + np.where(gap == 0, bound, 0).max(op.axis, keepdims=True, initial=0)
    widest = np.where(contends, bound, 0).max(op.axis, keepdims=True, initial=0)
    result, high = Estimate(value, nonnegative=True), p
    if x.error:
        high, inherited = _inherited(p, gap, bound, x.error.variance, op.axis)
        unknown = np.broadcast_to(~np.isfinite(x.bound), p.shape).any(op.axis, keepdims=True)
        result = result.with_error(inherited).unbounded(np.asarray(unknown))

    subtraction = np.where(high > 0, U * (gap + bound + widest), 0)
    power = subtraction + _EXP_ERROR
    power_variance = np.square(subtraction) + _EXP_ERROR**2
    division = affine.DIVISION_ROUNDINGS
    own = Error(
        np.expm1(power + total(high * power) + (count + division + 1) * U),
        power_variance + total(high**2 * power_variance) + (count + division**2 + 1) * U**2,
    )
    result = result.with_error(own.scaled(np.where(high > 0, np.maximum(high, context.tiny), 0)))
    if not context.retest or not p.size:
        return result
    # A whole row shares the error of its sum.
    peaks = p.max(op.axis, keepdims=True)
    repeating = repeats.repeating(functools.partial(terms_along, (op.axis,), p), peaks.shape, count)
    return replace(result.without_variance(repeating), draws=effective_count(peaks))


def _inherited(
    p: Array, gap: Array, bound: Array, variance: Array, axis: int
) -> tuple[Array, Error]:
    """The highest that each probability can be, and its error, given the errors of the logits."""

    def others(array: Array) -> Array:
        return np.asarray(np.maximum(array.sum(axis, keepdims=True) - array, 0))

    defined = p.any(axis, keepdims=True)
    raised, lowered = (np.where(defined, np.exp(by - gap), 0) for by in (bound, -bound))
    high = np.where(raised > 0, raised / (raised + others(lowered)), 0)
    low = np.where(lowered > 0, lowered / (lowered + others(raised)), 0)
    spread = np.square(high) * (np.square(1 - low) * variance + others(np.square(high) * variance))
    return high, Error(np.maximum(high - p, p - low), spread)
