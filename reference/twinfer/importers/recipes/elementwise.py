"""Activations and other elementwise formulas, written to avoid overflow and cancellation."""

import functools
import math
from collections.abc import Callable

import numpy as np

from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.graph.ops.elementwise import broadcast_shapes
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_SOFTSIGN_SATURATED = 2.0**60


def plain(formula: Function | Callable[..., Value]) -> Callable[..., Value]:
    """The lowering of an operator that has no attributes."""
    if isinstance(formula, Function):
        return lambda node, x, *others: x.map(formula, *others)
    return lambda node, *operands: formula(*operands)


def chained(function: Function) -> Callable[..., Value]:
    """The lowering of an operator that combines any number of operands."""
    return lambda node, *operands: functools.reduce(lambda a, b: a.map(function, b), operands)


def rounded_once(lowering: Callable[..., Value]) -> Lowering:
    """A lowering of several steps, which half-precision operands go through as float32."""

    def lower(node: object, x: Value, *others: Value | None) -> Value:
        return lowering(node, x.widened(), *(y and y.widened() for y in others)).cast(x.dtype)

    return lower


def logical_not(x: Value) -> Value:
    return x.map(Function.EQUAL, False)


def relu(x: Value) -> Value:
    return x.clamp(0.0)


def square(x: Value) -> Value:
    return x * x


def rsqrt(x: Value) -> Value:
    return 1 / x.map(Function.SQRT)


def ceil(x: Value) -> Value:
    return -(-x).map(Function.FLOOR)


def sign(x: Value) -> Value:
    if x.dtype.kind != "f":
        return x.clamp(-1 if x.dtype.kind == "i" else 0, 1)
    return (x.constant(0) < x).where(x.constant(1), (x < 0).where(x.constant(-1), x))


def floor_mod(a: Value, b: Value) -> Value:
    """The remainder with the sign of the divisor. A zero keeps the sign of the dividend."""
    rest = a.map(Function.FMOD, b)
    if a.dtype.kind == "u":
        return rest
    signed = (rest < 0).map(Function.EQUAL, b < 0).where(rest, rest + b)
    return rest.map(Function.EQUAL, 0).where(rest, signed)


def leaky_relu(x: Value, slope: float) -> Value:
    """`x`, or its product with the float32 `slope` where it is negative."""
    return x.widened().map(Function.PRELU, slope).cast(x.dtype)


def hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    return (x * slope + offset).clamp(0.0, 1.0)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def elu(x: Value, alpha: float = 1, width: float = 1) -> Value:
    return relu(x) + (x.clamp(high=0.0) / width).map(Function.EXPM1) * alpha


def softplus(x: Value) -> Value:
    return relu(x) + (-abs(x)).map(Function.EXP).map(Function.LOG1P)


def softsign(x: Value) -> Value:
    """x / (|x| + 1). The clamp changes no finite result, and keeps ∞ / ∞ out of it."""
    x = x.clamp(-_SOFTSIGN_SATURATED, _SOFTSIGN_SATURATED)
    return x / (abs(x) + 1)


def mish(x: Value) -> Value:
    return x * softplus(x).map(Function.TANH)


def gelu(x: Value, *, approximate: bool) -> Value:
    """x Φ(x). In the approximate form, (1 + tanh(z)) / 2 is computed as σ(2z)."""
    if not approximate:
        return x * 0.5 * ((x * math.sqrt(0.5)).map(Function.ERF) + 1)
    gain = 2 * math.sqrt(2 / math.pi)
    return x * (x * (x * x * (0.044715 * gain) + gain)).map(Function.SIGMOID)


def power(x: Value, exponent: Value) -> Value:
    """`x` to a power, in the type of `x` whatever that of the exponent."""
    if exponent.is_constant and exponent.size == 1:
        count = exponent.scalar("an exponent")
        if count in (1, 2, 3):
            factor = x.widened() if count == 3 else x
            product = functools.reduce(Value.__mul__, [factor] * int(count)).cast(x.dtype)
            return product.reshape(broadcast_shapes(x.shape, exponent.shape))
    if x.dtype == exponent.dtype:
        return x.map(Function.POW, exponent)
    if x.dtype.kind == "f":
        wide = np.float64 if np.float64 in (x.dtype, exponent.dtype) else np.float32
        return x.cast(wide).map(Function.POW, exponent.cast(wide)).cast(x.dtype)
    if exponent.dtype.kind != "f":
        return x.cast(np.int64).map(Function.POW, exponent.cast(np.int64)).cast(x.dtype)
    return _real_power_of_integer(x, exponent)


def lp_norm(x: Value, order: float, total: Callable[[Value], Value]) -> Value:
    """(Σ |x|ᵖ)^(1/p), for the sums that `total` takes."""
    require(order > 0, f"p is {order}")
    sums = total(power(abs(x), x.constant(order)))
    return sums.map(Function.SQRT) if order == 2 else power(sums, x.constant(1 / order))


def _real_power_of_integer(x: Value, exponent: Value) -> Value:
    """The truncated power. Whole exponents use integers: a float one ULP low would lose 1."""
    whole = exponent.map(Function.FLOOR).map(Function.EQUAL, exponent)
    inexact = x.cast(np.float64).map(Function.POW, exponent.cast(np.float64))
    return whole.where(x.map(Function.POW, exponent.cast(x.dtype)), inexact.cast(x.dtype))
