"""Fixed-point scaling of int32 values, which leaves out the cases that constants rule out."""

from collections.abc import Sequence

from twinfer.graph.ops import Rounding
from twinfer.graph.types import Array
from twinfer_accel.kernels.cpu import x86
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.scalars import INT, LONG, c_type, literal

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_SHIFTS = (-31, 30)


def rescale(
    m: Math,
    operands: Sequence[str],
    rounding: Rounding,
    multipliers: Array | None,
    shifts: Array | None,
) -> str:
    """`multipliers` and `shifts` are all the values of those operands, if they are constant."""
    x, multiplier, shift = operands
    least, most = _extremes(shifts)
    if least == most:
        shift = m.number(least)
    if least < _SHIFTS[0] or most > _SHIFTS[1]:
        shift = m.clamp(shift, *_SHIFTS)
    smallest, largest = _extremes(multipliers)
    may_saturate, zero = smallest == _LOWEST, m.number(0)
    if rounding is Rounding.SINGLE:
        if most >= 0 or may_saturate:
            return _rounded_once(m, x, multiplier, shift)
        return _shifted_half_up(m, _upper_product(m, x, multiplier, 0), shift)
    if _SHIFTS[0] <= least == most < 0 and 0 <= smallest <= largest <= _HIGHEST - 2 ** (-1 - most):
        # The product has the sign of x, and room for the half of the second rounding too.
        high = _upper_product(m, x, multiplier, 2**30 + 2 ** (30 - most))
        return f"({high} + ({x} >> 31)) >> {-most}"
    if most > 0:
        x = m.let(f"{x} << ({shift} > {zero} ? {shift} : {zero})")
    high = _upper_product(m, x, multiplier, 2**30)
    if may_saturate:
        # Only the square of the lowest value wraps round to it.
        high = m.let(f"{high} == {m.number(_LOWEST)} ? {m.number(_HIGHEST)} : {high}")
    if least >= 0:
        return high
    # One less moves the ties of negative values away from zero, and nothing else.
    lowered = _shifted_half_up(m, m.let(f"{high} + ({high} >> 31)"), shift)
    return lowered if most < 0 else f"{shift} < {zero} ? {lowered} : {high}"


def _extremes(values: Array | None) -> tuple[int, int]:
    if values is None:
        return _LOWEST, _HIGHEST
    return int(values.min(initial=_HIGHEST)), int(values.max(initial=_LOWEST))


def _shifted_half_up(m: Math, x: str, shift: str) -> str:
    """x × 2^shift for a negative shift. Nothing is added first, so nothing overflows."""
    halves = m.let(f"{x} >> ~({shift})")
    return m.let(f"{halves} - ({halves} >> 1)")


def _product(m: Math, a: str, b: str) -> str:
    factors = (m.code.convert(value, INT, LONG, m.width) for value in (a, b))
    return m.code.let(LONG, m.width, " * ".join(factors))


def _upper_product(m: Math, a: str, b: str, nudge: int) -> str:
    """The low 32 bits of (a × b + nudge) >> 31."""
    code, width = m.code, m.width
    if width < 8 or not x86.is_available(code.target):
        nudged = f"({_product(m, a, b)} + {literal(nudge, LONG, width)}) >> 31"
        return m.let(code.convert(nudged, LONG, INT, width))
    multiply = x86.multiply_evens(code, width)
    as_ints, as_longs = f"as_{c_type(INT, width)}", f"as_{c_type(LONG, width // 2)}"
    start = f"{as_ints}({literal(nudge, LONG, width // 2)})"
    odd_lanes = ".s" + "".join(f"{lane | 1:x}" for lane in range(width))
    even = m.let(f"{multiply}({start}, {a}, {b})")
    odd = m.let(f"{multiply}({start}, {a}{odd_lanes}, {b}{odd_lanes})")
    parts = f"{as_ints}({as_longs}({even}) >> 31), {as_ints}({as_longs}({odd}) << 1)"
    picks = ", ".join(str(lane + lane % 2 * width) for lane in range(width))
    return m.let(f"__builtin_shufflevector({parts}, {picks})")


def _rounded_once(m: Math, x: str, multiplier: str, shift: str) -> str:
    code, wide = m.code, Math(m.code, LONG, m.width)
    places = code.convert(f"{m.number(30)} - {shift}", INT, LONG, m.width)
    halves = wide.let(f"({_product(m, x, multiplier)} >> {places}) + {wide.number(1)}")
    rounded = wide.clamp(wide.let(f"{halves} >> {wide.number(1)}"), _LOWEST, _HIGHEST)
    return code.convert(rounded, LONG, INT, m.width)
