"""Sums of K terms or products, taken in any order."""

import functools
import math
from collections.abc import Callable

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.bounds import affine, repeats
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate, OpenSum, correlated
from twinfer_harness.diffs.values.float32 import U, finite_part, largest


def plain_sum(
    total: Callable[[Array], Array],
    terms: Callable[..., Array],
    count: int,
    context: Context,
    x: Estimate,
) -> Estimate:
    """The sums `total(x)`, of `count` terms each. `terms(x, coordinates)` lists some of them."""
    x = _summand(x, count, context)
    error = x.error and Error(*map(total, in_full(x)))
    magnitude = total(finite_part(x.reach))
    whole = x.error is None and largest(magnitude) <= 1 / U and affine.is_whole(x.value)
    terms_of_sum = OpenSum(magnitude, max(count, 2), count, whole)
    return _screened(Estimate(total(x.value), error, terms_of_sum), terms, count, context, x)


def mean(total: Estimate, share: Array, context: Context) -> Estimate:
    """A plain sum divided by its count. K terms took K − 1 additions, so one rounding is spare."""
    return affine.fold(total, affine.Affine(affine.DIVISION_ROUNDINGS - 1, share), context)


def sum_of_products(
    product: Callable[[Array, Array], Array],
    terms: Callable[..., Array],
    count: int,
    context: Context,
    a: Estimate,
    b: Estimate,
) -> Estimate:
    """The bilinear `product(a, b)`, of `count` terms each. `terms(a, b, coordinates)` lists some.

    The K roundings of the products and their sum leave out that of a bias.
    """
    a, b = _summand(a, count, context), _summand(b, count, context)
    value = product(a.value, b.value)
    reach_a, reach_b = a.reach, b.reach
    peak = largest(reach_a) + largest(reach_b)
    if not math.isfinite(peak):
        reach_a, reach_b = finite_part(reach_a), finite_part(reach_b)

    from_a = from_b = None
    if a.error:
        bound, variance = in_full(a)
        from_a = Error(product(bound, reach_b), product(variance, np.square(reach_b)))
    if b.error:
        bound, variance = in_full(b)
        from_b = Error(product(reach_a, bound), product(np.square(reach_a), variance))

    # A folded weight that is flushed loses up to the smallest normal times the other factor.
    factors: Array | float = count * peak
    if not peak < 1 / U:
        factors = product(reach_a, np.ones_like(reach_b)) + product(np.ones_like(reach_a), reach_b)
    open_sum = OpenSum(product(reach_a, reach_b), count, 2 * count + factors)
    result = Estimate(value, correlated(from_a, from_b), open_sum)
    if not math.isfinite(peak) and result.error:
        unsure = product(_infinite(a), _unsigned(b)) + product(_unsigned(a), _infinite(b))
        result = result.unbounded(unsure > 0)
    return _screened(result, terms, count, context, a, b)


def _summand(x: Estimate, count: int, context: Context) -> Estimate:
    x = x.as_operand(context)
    return repeats.with_shared_errors(x, count) if context.retest else x


def _screened(
    y: Estimate, terms: Callable[..., Array], count: int, context: Context, *operands: Estimate
) -> Estimate:
    if not context.retest:
        return y
    listed = functools.partial(terms, *(x.value for x in operands))
    return y.without_variance(repeats.repeating(listed, y.value.shape, count))


def in_full(x: Estimate) -> tuple[Array, Array]:
    """The bound and the variance, in the tensor's shape."""
    return np.broadcast_to(x.bound, x.value.shape), np.broadcast_to(x.variance, x.value.shape)


def _infinite(x: Estimate) -> Array:
    return np.asarray(np.isinf(x.value), np.float64)


def _unsigned(x: Estimate) -> Array:
    """1 where the device's value may be zero or not, or of either sign."""
    return np.asarray((x.bound > 0) & (x.bound >= np.abs(x.value)), np.float64)
