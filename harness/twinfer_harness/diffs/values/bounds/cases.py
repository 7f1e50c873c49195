"""Elements that hold one of a few known values, because rounding may tip a decision."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.ops.elementwise import COMPARISONS
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate, exact
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.float32 import largest

MOST = 8
"""The most cases that are told apart. With more, only the bound remains."""

_UNROUNDED = COMPARISONS | {
    Function.ABS,
    Function.CLAMP,
    Function.FLOOR,
    Function.MAX,
    Function.MIN,
    Function.NEG,
    Function.ROUND,
}
_CORRECTLY_ROUNDED = frozenset({Function.ADD, Function.SUB, Function.MUL})


def listed(x: Estimate) -> tuple[Array, ...]:
    """Every value that the elements may hold, or nothing if they cannot be listed."""
    return x.cases or (() if x.open_sum or x.bound.any() else (x.value,))


def distance(a: Array, b: Array) -> Array:
    """|a − b|: zero for equal infinities and for two NaNs, and infinite for a single NaN."""
    gap = np.abs(np.subtract(a, b, dtype=np.float64))
    if a.dtype.kind != "f":
        # Neighbouring 64-bit integers can be one float64.
        return np.asarray(np.maximum(gap, a != b))
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def certain(value: Array) -> Estimate:
    return Estimate(value, verbatim=value.dtype.kind != "f")


def one_of(value: Array, cases: Sequence[Array]) -> Estimate:
    """Each element is that of `value`, or that of one of the `cases`."""
    stack = np.stack(np.broadcast_arrays(value, *cases))
    bound = np.asarray(distance(stack, value).max(axis=0))
    if not bound.any():
        return certain(value)
    stack.sort(axis=0)
    rank = np.zeros(stack.shape, np.intp)
    rank[1:] = np.cumsum(distance(stack[1:], stack[:-1]) > 0, axis=0)
    count = int(rank.max()) + 1
    if count > MOST:
        return Estimate(value, Error.of(bound))
    distinct = np.repeat(stack[:1], count, axis=0)
    np.put_along_axis(distinct, rank, stack, axis=0)
    return Estimate(value, Error.of(bound), cases=tuple(map(np.asarray, distinct)))


def between(value: Array, ends: Sequence[Array]) -> Estimate:
    """Each element is a whole number between those of `value` and the `ends`."""
    stack = np.stack(np.broadcast_arrays(value, *ends))
    low, high = np.asarray(stack.min(axis=0)), np.asarray(stack.max(axis=0))
    width = distance(low, high)
    if not largest(width) < MOST:
        return Estimate(value, Error.of(np.maximum(distance(low, value), distance(high, value))))
    inner = (np.where(step < width, low + step, high) for step in range(1, int(largest(width))))
    return one_of(value, [low, high, *inner])


def either(nominal: Estimate, others: Sequence[Estimate], doubt: Array) -> Estimate:
    """Where there is `doubt`, an element may come from any of the `others`. No sum is open."""
    options = [listed(y) for y in (nominal, *others)]
    if all(options):
        return one_of(nominal.value, list(itertools.chain(*options)))
    bound = nominal.bound
    for y in others:
        bound = np.maximum(bound, distance(y.value, nominal.value) + y.bound)
    variance = np.where(doubt, np.square(bound), nominal.variance)
    return Estimate(
        nominal.value,
        Error(bound, variance),
        verbatim=nominal.verbatim & ~doubt,
        nonnegative=all(y.nonnegative for y in (nominal, *others)),
    )


def aligned(operands: Sequence[Estimate]) -> list[tuple[Array, ...]]:
    """Sets of operands that cover all cases, for an operator that copies elements."""
    options = [listed(x) for x in operands] if any(x.cases for x in operands) else []
    if not options or not all(options):
        return []
    count = max(map(len, options))
    return [tuple(cases[i % len(cases)] for cases in options) for i in range(count)]


def enumerated(op: ops.Op, context: Context, operands: Sequence[Estimate]) -> Estimate | None:
    """An elementwise operator on each combination of cases, if it rounds none of them."""
    function = op.function if isinstance(op, ops.Elementwise) else None
    if not isinstance(op, ops.ELEMENTWISE) or function is Function.WHERE:
        return None
    if not any(x.cases for x in operands):
        return None
    operands = [x.as_operand(context) for x in operands]
    options = [listed(x) for x in operands]
    if not 0 < math.prod(map(len, options)) <= 2 * MOST:
        return None
    is_cast = isinstance(op, ops.Cast)
    unrounded = is_cast or operands[0].value.dtype.kind != "f" or function in _UNROUNDED
    if not (unrounded or function in _CORRECTLY_ROUNDED):
        return None
    compute = evaluate if is_cast else exact
    results = [compute(op, each)[0] for each in itertools.product(*options)]
    if not (unrounded or all((y.astype(np.float32) == y).all() for y in results)):
        return None
    return one_of(compute(op, [x.value for x in operands])[0], results)
