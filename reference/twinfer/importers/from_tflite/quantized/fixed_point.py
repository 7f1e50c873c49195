"""Fixed-point arithmetic on int32 tensors. In Qm, an integer n stands for n × 2^(m − 31)."""

import math

import numpy as np
from numpy.typing import ArrayLike

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction, Rounding
from twinfer.graph.types import Array
from twinfer.importers.from_tflite.quantized.encoding import round_away
from twinfer.importers.recipes.linear import reduce
from twinfer.importers.value import Value

LARGEST = 2**31 - 1
"""It also stands for 1 in Q0."""


def fixed(real: float, whole_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - whole_bits))


def split_ratio(ratio: ArrayLike) -> tuple[Array, Array]:
    """The multiplier and shift for which ratio ≈ multiplier × 2^(shift − 31)."""
    fraction, shift = np.frexp(np.asarray(ratio, np.float64))
    multiplier = round_away(fraction * 2**31)
    carry = multiplier > LARGEST
    multiplier = np.where(carry, multiplier / 2, multiplier)
    shift = np.where(carry, shift + 1, shift)
    kept = (shift >= -31) & np.isfinite(multiplier)
    return np.where(kept, multiplier, 0).astype(np.int32), np.where(kept, shift, 0).astype(np.int32)


def rescale(
    x: Value,
    multiplier: Value | Array | int,
    shift: Value | Array | int = 0,
    rounding: Rounding = Rounding.DOUBLE,
) -> Value:
    """x × multiplier × 2^(shift − 31). With no shift, a Qm times a Qn gives a Q(m + n)."""
    operands = (v if isinstance(v, Value) else x.constant(v) for v in (multiplier, shift))
    return x.apply(ops.Rescale(rounding), *operands)


def scaled(x: Value, ratio: ArrayLike) -> Value:
    """x × ratio, rounded twice."""
    return x if np.all(np.equal(ratio, 1)) else rescale(x, *split_ratio(ratio))


def shift_left(x: Value, bits: Value | int) -> Value:
    """x × 2^bits, for 0 to 29 bits, saturating."""
    return rescale(x, 2**30, bits + 1, Rounding.SINGLE)


def shift_right(x: Value, bits: int) -> Value:
    """x / 2^bits, with halves rounded away from zero. |x| must be below 2^30."""
    return rescale(x, LARGEST, -bits)


def headroom(column: Value) -> Value:
    """How often each element can double within int32, up to 31. The last axis has extent 1."""
    magnitude = column.map(Function.MAX, -column - 1)
    below = magnitude < column.constant(2 ** np.arange(31))
    return reduce(below.cast(np.int32), [-1], Reduction.SUM)


def normalized(column: Value) -> tuple[Value, Value]:
    """Each element shifted left as far as it goes, and by how many bits."""
    bits = headroom(column)
    powers = column.constant((2 ** np.arange(32)).astype(np.int32))
    return column * powers.apply(ops.Gather(0), bits), bits


def reciprocal(column: Value) -> tuple[Value, Value]:
    """For positive integers, r in Q0 and n for which 1 / x ≈ r × 2^(n − 30)."""
    mantissa, bits = normalized(column)
    return _reciprocal_of_one_plus((mantissa - 2**30) * 2), bits


def inverse_sqrt(column: Value) -> tuple[Value, Value]:
    """The multiplier and shift of 1 / √x, by five Newton steps in Q3. Below 1, x counts as 1."""
    small = column < 2**29
    x = small.where(column, column / 4)
    pairs = headroom(x) / 2 - 1
    half = shift_right(shift_left(x, pairs * 2) / 2, 1)
    root = x.constant(fixed(1, 3))
    for _ in range(5):
        cube = shift_left(rescale(rescale(root, root), root), 6)
        root = shift_left(rescale(root, fixed(1.5, 3)) - rescale(half, cube), 3)
    shift = pairs + small.cast(np.int32) - 12
    multiplier = shift_left(rescale(root, fixed(math.sqrt(0.5))), shift.clamp(0))
    regular = column.constant(1) < column
    return regular.where(multiplier, LARGEST), regular.where(shift.clamp(high=0), 0)


def exp_of_negative(x: Value) -> Value:
    """From Q5, for x ≤ 0, to Q0: a series over the last quarter, then a factor for each bit."""
    quarter = fixed(0.25, 5)
    quarters = (-x - 1) / quarter
    t = shift_left(x + quarters * quarter, 5) + fixed(1 / 8)
    square = rescale(t, t)
    higher = shift_right(rescale(square, square), 2) + rescale(square, t)
    series = t + shift_right(rescale(higher, fixed(1 / 3)) + square, 1)
    centre = fixed(math.exp(-1 / 8))
    y = rescale(series, centre) + centre
    for bit in range(7):
        clear = (quarters / 2**bit).map(Function.FMOD, 2) < 1
        y = clear.where(y, rescale(y, fixed(math.exp(-(2**bit) / 4))))
    return (x < 0).where(y, LARGEST)


def log_of_sum(column: Value) -> Value:
    """From Q12, for x ≥ 1, to Q5: whole and half octaves, then a rational function of the rest."""
    root_half, fourth_root = fixed(math.sqrt(0.5)), 2**0.25
    mantissa, bits = normalized(column)
    other_bits = headroom(rescale(column, root_half))
    rest = shift_left(rescale(mantissa, root_half), 1)
    rest = rest.map(Function.MIN, shift_left(column, other_bits))
    octaves = (bits * -fixed(1, 6) + fixed(11.25, 6)).map(
        Function.MAX, other_bits * -fixed(1, 6) + fixed(11.75, 6)
    )
    centre = fixed(1 / fourth_root)
    mean, offset = _half_sum(rest, centre), (rest - centre) * 2
    square = rescale(offset, offset)
    cubic = rescale(rescale(offset, square), fixed(11 / 240 * fourth_root))
    numerator = shift_right(rescale(offset, rest) + cubic, 6)
    inner = offset + rescale(square, fixed(fourth_root / 20)) + fixed(2 / fourth_root - fourth_root)
    excess = rescale(mean, inner) + rescale(offset, fixed(fourth_root / 4))
    fraction = rescale(numerator, _reciprocal_of_one_plus(excess))
    return shift_left(rescale(octaves, fixed(math.log(2))) + fraction, 1)


def _half_sum(x: Value, odd: int) -> Value:
    """(x + odd) / 2 rounded up, for x ≥ 0, without overflow."""
    return x / 2 + (odd + 1) // 2


def _reciprocal_of_one_plus(x: Value) -> Value:
    """In Q0, for x in [0, 1), by three Newton steps in Q2."""
    half = _half_sum(x, LARGEST)
    y = rescale(half, fixed(-32 / 17, 2)) + fixed(48 / 17, 2)
    for _ in range(3):
        y = y + shift_left(rescale(y, y.constant(fixed(1, 2)) - rescale(half, y)), 2)
    return shift_left(y, 1)
