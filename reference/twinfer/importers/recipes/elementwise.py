"""Activations and other elementwise formulas, written to avoid overflow and cancellation."""

import functools
import math
from collections.abc import Callable

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value

_LARGEST_EXPONENT = 4


def plain(formula: Function | Callable[..., Value]) -> Lowering:
    """The lowering of an operator that has no attributes."""
    if isinstance(formula, Function):
        return lambda node, x, *others: x.map(formula, *others)
    return lambda node, *operands: formula(*operands)


def chained(function: Function) -> Lowering:
    """The lowering of an operator that combines any number of operands."""
    return lambda node, *operands: functools.reduce(lambda a, b: a.map(function, b), operands)


def relu(x: Value) -> Value:
    return x.clamp(0.0)


def square(x: Value) -> Value:
    return x * x


def rsqrt(x: Value) -> Value:
    return 1 / x.map(Function.SQRT)


def ceil(x: Value) -> Value:
    return -(-x).map(Function.FLOOR)


def round_half_even(x: Value) -> Value:
    return x.apply(ops.Elementwise(Function.FAKE_QUANTIZE, (1.0, -math.inf, math.inf)))


def hard_sigmoid(x: Value, slope: float, offset: float) -> Value:
    return (x * slope + offset).clamp(0.0, 1.0)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


def expm1(x: Value) -> Value:
    """eˣ − 1 as tanh(x / 2) × (eˣ + 1), which keeps its precision near 0."""
    return (x * 0.5).map(Function.TANH) * (x.map(Function.EXP) + 1)


def elu(x: Value, alpha: float = 1, width: float = 1) -> Value:
    return relu(x) + expm1(x.clamp(high=0.0) / width) * alpha


def mish(x: Value) -> Value:
    """tanh(softplus(x)) is (1 − s²) / (1 + s²) for s = σ(−x), and 1 − s is σ(x)."""
    s = (-x).map(Function.SIGMOID)
    return x * (x.map(Function.SIGMOID) * (s + 1) / (s * s + 1))


def gelu(x: Value, *, approximate: bool) -> Value:
    """(1 + tanh(z)) / 2 is σ(2z)."""
    if not approximate:
        raise UnsupportedError("without the tanh approximation")
    gain = 2 * math.sqrt(2 / math.pi)
    return x * (x * (x * x * (0.044715 * gain) + gain)).map(Function.SIGMOID)


def power(x: Value, exponent: Value) -> Value:
    exponents = exponent.array("an exponent")
    if x.is_constant:
        with np.errstate(all="ignore"):
            base = x.array("a base")
            return x.constant(
                np.power(base.astype(float) if x.dtype.kind == "f" else base, exponents)
            )
    if np.unique(exponents).size != 1:
        raise UnsupportedError("with several exponents")
    return raised(x, float(exponents.flat[0])).broadcast(
        np.broadcast_shapes(x.shape, exponent.shape)
    )


def raised(x: Value, exponent: float) -> Value:
    """A small power in steps of a quarter, as a product of x and its roots."""
    if not 0 < abs(exponent) <= _LARGEST_EXPONENT or exponent * 4 % 1:
        raise UnsupportedError(f"with the exponent {exponent:g}")
    whole, quarters = divmod(int(abs(exponent) * 4), 4)
    factors = [x] * whole
    if quarters:
        root = x.map(Function.SQRT)
        factors += [root] * (quarters // 2)
        factors += [root.map(Function.SQRT)] if quarters % 2 else []
    product = functools.reduce(Value.__mul__, factors)
    return product if exponent > 0 else 1 / product
