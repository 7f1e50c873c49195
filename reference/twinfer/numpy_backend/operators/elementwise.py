"""Elementwise functions, casts and batch normalisation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer.graph.types import Array, DType


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    return np.where(b == 0, 0, (a - np.fmod(a, b)) // b)


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        # NumPy takes a root for a power of ½, which differs from C's pow at −0 and −∞.
        unsigned = (exponent == 0.5) & ((base == 0) | np.isinf(base))
        return np.asarray(np.where(unsigned, np.abs(base), base) ** exponent)
    of_unit = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, of_unit, base ** np.maximum(exponent, 0))


def _erf(x: Array) -> Array:
    from scipy.special import erf  # SciPy takes long to import.

    return np.asarray(erf(x))


def _clamp(x: Array, low: float, high: float) -> Array:
    if x.dtype.kind != "f":
        limits = np.iinfo(x.dtype)
        low, high = (int(min(max(end, limits.min), limits.max)) for end in (low, high))
    return np.asarray(np.minimum(np.maximum(x, low), high))


def _round_float(x: Array, bits: float, least_exponent: float) -> Array:
    exponent = np.frexp(x)[1] - 1
    step = 2.0 ** (np.maximum(exponent, float(least_exponent)) - bits)
    return np.asarray(np.rint(x / step) * step)


def _sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, decay, 1.0) / (1.0 + decay))


FUNCTIONS: dict[Function, Callable[..., Array]] = {
    Function.COPY: lambda x: x,
    Function.ADD: np.add,
    Function.SUB: np.subtract,
    Function.MUL: np.multiply,
    Function.DIV: _divide,
    Function.FMOD: np.fmod,
    Function.POW: _power,
    Function.BIT_AND: np.bitwise_and,
    Function.BIT_OR: np.bitwise_or,
    Function.BIT_XOR: np.bitwise_xor,
    Function.SHIFT_LEFT: np.left_shift,
    Function.SHIFT_RIGHT: np.right_shift,
    Function.EQUAL: np.equal,
    Function.LESS: np.less,
    Function.LESS_EQUAL: np.less_equal,
    Function.WHERE: np.where,
    Function.MAX: np.maximum,
    Function.MIN: np.minimum,
    Function.PRELU: lambda x, slope: np.where(x < 0, x * slope, x),
    Function.CLAMP: _clamp,
    Function.ABS: np.abs,
    Function.NEG: np.negative,
    Function.FLOOR: np.floor,
    Function.ROUND: np.rint,
    Function.ROUND_FLOAT: _round_float,
    Function.SQRT: np.sqrt,
    Function.EXP: np.exp,
    Function.EXPM1: np.expm1,
    Function.LOG: np.log,
    Function.LOG1P: np.log1p,
    Function.SIN: np.sin,
    Function.COS: np.cos,
    Function.TAN: np.tan,
    Function.ASIN: np.arcsin,
    Function.ACOS: np.arccos,
    Function.ATAN: np.arctan,
    Function.SINH: np.sinh,
    Function.COSH: np.cosh,
    Function.ASINH: np.arcsinh,
    Function.ACOSH: np.arccosh,
    Function.ATANH: np.arctanh,
    Function.ERF: _erf,
    Function.SIGMOID: _sigmoid,
    Function.TANH: np.tanh,
    Function.FAKE_QUANTIZE: lambda x, scale, *ends: scale * _clamp(np.rint(x / scale), *ends),
}


def with_stored_parameters(op: ops.Op, dtype: DType) -> ops.Op:
    """`op` with the values that it may write rounded to the tensor's float type."""
    if dtype.kind != "f":
        return op
    with np.errstate(over="ignore"):
        if isinstance(op, ops.Elementwise) and op.parameters:
            return replace(op, parameters=tuple(float(dtype.type(p)) for p in op.parameters))
        if isinstance(op, ops.Pad):
            return replace(op, value=float(dtype.type(op.value)))
        if isinstance(op, ops.Resize) and op.extrapolation is not None:
            return replace(op, extrapolation=float(dtype.type(op.extrapolation)))
    return op


def elementwise(op: ops.Elementwise, *operands: Array) -> Array:
    return FUNCTIONS[op.function](*operands, *op.parameters)


def cast(op: ops.Cast, x: Array) -> Array:
    dtype = np.dtype(op.dtype)
    if dtype.kind == "f":
        return x if x.dtype.kind == "f" else x.astype(dtype).astype(np.float64)
    if x.dtype.kind != "f" or dtype.kind == "b":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    low, high = dtype.type(limits.min), dtype.type(limits.max)
    return np.where(x >= limits.max, high, np.where(x <= limits.min, low, inside))


def batch_norm(op: ops.BatchNorm, x: Array, *statistics: Array) -> Array:
    along_axis = (-1,) + (1,) * (x.ndim - op.axis - 1)
    gamma, beta, mean, variance = (vector.reshape(along_axis) for vector in statistics)
    return np.asarray((x - mean) * (gamma / np.sqrt(variance + op.epsilon)) + beta)


def rescale(op: ops.Rescale, x: Array, multiplier: Array, shift: Array) -> Array:
    x, multiplier, shift = (v.astype(np.int64) for v in (x, multiplier, shift.clip(-31, 30)))
    limits = np.iinfo(np.int32)
    if op.rounding is ops.Rounding.SINGLE:
        divisor = 2 ** (31 - shift)
        scaled = (x * multiplier + divisor // 2) // divisor
        return np.asarray(scaled.clip(limits.min, limits.max), np.int32)
    raised = (x * 2 ** np.maximum(shift, 0)).astype(np.int32)
    high = np.minimum((raised * multiplier + 2**30) // 2**31, limits.max)
    divisor = 2 ** np.maximum(-shift, 0)
    return np.asarray(np.sign(high) * ((np.abs(high) + divisor // 2) // divisor), np.int32)
