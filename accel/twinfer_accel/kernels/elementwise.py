"""Elementwise functions, casts and batch normalisation, on values of any width."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.graph.ops import Function
from twinfer.graph.types import DType
from twinfer_accel.kernels.code import Code, lanes_of, splat
from twinfer_accel.kernels.cpu import functions
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.scalars import (
    BOOL,
    FLOAT,
    INT,
    c_type,
    highest,
    literal,
    lowest,
    mask_type,
    swizzle,
)

_NEAREST = """\
static inline __attribute__((always_inline)) {f} nearest_{f}({f} x)
{{
#if (defined(__SSE4_1__) || defined(__aarch64__)) && __has_builtin(__builtin_elementwise_roundeven)
    return __builtin_elementwise_roundeven(x);
#else
    const {f} size = as_{f}(as_{i}(x) & 0x7FFFFFFF);
    const {f} whole = size < 0x1p23f ? size + 0x1p23f - 0x1p23f : size;
    return as_{f}(as_{i}(whole) | (as_{i}(x) & ~0x7FFFFFFF));
#endif
}}"""
"""Either way a CPU makes no call."""


@dataclass(frozen=True)
class Math:
    """Writes expressions over named values of one type and width."""

    code: Code
    dtype: DType
    width: int

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def _is_gpu_byte(self) -> bool:
        """Rusticl's compiler crashes on a maximum of these and a constant that is spelled out."""
        return self.dtype.itemsize == 1 and not self.code.target.is_cpu

    def number(self, value: float) -> str:
        return literal(value, self.dtype, self.width)

    def let(self, expression: str) -> str:
        return self.code.let(self.dtype, self.width, expression)

    def arithmetic(self, a: str, operator: str, b: str) -> str:
        """Signed scalars would overflow into undefined behaviour, so they wrap as unsigned."""
        if self.is_float or self.width > 1:
            return f"{a} {operator} {b}"
        return f"({c_type(self.dtype)})((ulong){a} {operator} (ulong){b})"

    def negate(self, x: str) -> str:
        return f"-{x}" if self.is_float else self.arithmetic(self.number(0), "-", x)

    def divide(self, a: str, b: str) -> str:
        if self.is_float:
            return f"{a} / {b}"
        if self.dtype.kind == "i":
            a = self.let(f"{b} == {self.number(-1)} ? {self.negate(a)} : {a}")
        return f"{b} == {self.number(0)} ? {self.number(0)} : {a} / {self._safe_divisor(b)}"

    def remainder(self, a: str, b: str) -> str:
        return f"fmod({a}, {b})" if self.is_float else f"{a} % {self._safe_divisor(b)}"

    def _safe_divisor(self, b: str) -> str:
        """1 in place of 0, and of -1, over which the lowest value traps."""
        traps = (0, -1) if self.dtype.kind == "i" else (0,)
        test = " | ".join(f"({b} == {self.number(value)})" for value in traps)
        return self.let(f"({test}) ? {self.number(1)} : {b}")

    def power(self, base: str, exponent: str) -> str:
        if self.is_float:
            return self.call("pow", base, exponent)
        zero, one = self.number(0), self.number(1)
        result, square, bits = self.let(one), self.let(base), self.let(exponent)
        with self.code.loop("bit", 8 * self.dtype.itemsize, unroll=1):
            product = self.arithmetic(result, "*", square)
            self.code.line(f"{result} = ({bits} & {one}) != {zero} ? {product} : {result};")
            self.code.line(f"{square} = {self.arithmetic(square, '*', square)};")
            self.code.line(f"{bits} = {bits} >> {one};")
        vanishes = f"({exponent} < {zero}) & ({base} != {one}) & ({base} != {self.number(-1)})"
        return f"({vanishes}) ? {zero} : {result}"

    def shift(self, x: str, direction: str, count: str) -> str:
        """OpenCL takes a count modulo the width, so one out of range is handled apart."""
        zero, last = self.number(0), self.number(8 * self.dtype.itemsize - 1)
        extends_sign = direction == ">>" and self.dtype.kind == "i"
        beyond = f"{x} >> {last}" if extends_sign else zero
        return f"(({count} < {zero}) | ({count} > {last})) ? {beyond} : {x} {direction} {count}"

    def call(self, function: str, *operands: str) -> str:
        """A built-in function. A CPU has other code for narrow vectors, which may round otherwise,
        so there a result would depend on where a row ends."""
        target = self.code.target
        if target.is_cpu and self.dtype == FLOAT and function in functions.INLINED:
            return functions.call(self.code, function, operands[0], self.width)
        if not target.is_cpu or self.width >= target.lanes:
            return f"{function}({', '.join(operands)})"
        vector, copies = c_type(self.dtype, target.lanes), target.lanes // self.width
        wide = (f"({vector})({', '.join([x] * copies)})" for x in operands)
        return f"{function}({', '.join(wide)}){swizzle(0, self.width)}"

    def call_by_lanes(self, function: str, x: str) -> str:
        """PoCL's vector sin and cos get small lanes wrong when another lane is huge."""
        lanes = lanes_of(x, self.width)
        return splat(", ".join(f"{function}({lane})" for lane in lanes), self.dtype, self.width)

    def wave(self, function: str, x: str) -> str:
        target = self.code.target
        if target.is_cpu and target.has_double and self.dtype == FLOAT:
            return functions.wave(self.code, function, x, self.width)
        return self.call_by_lanes(function, x)

    def truth(self, test: str) -> str:
        """A comparison of these values as booleans. One of vectors gives -1, not 1."""
        holds = f"({test})" if self.width == 1 else f"-({test})"
        return self.code.convert(holds, mask_type(self.dtype), BOOL, self.width)

    def where(self, condition: str, a: str, b: str) -> str:
        mask = mask_type(self.dtype)
        wide = self.code.convert(condition, BOOL, mask, self.width)
        return f"{wide} != {literal(0, mask, self.width)} ? {a} : {b}"

    def extreme(self, a: str, relation: str, b: str) -> str:
        """The larger (>) or smaller (<) value. NaN wins."""
        if self._is_gpu_byte:
            return f"{'max' if relation == '>' else 'min'}({a}, {b})"
        keeps_a = f"({a} {relation} {b}) | ({a} != {a})" if self.is_float else f"{a} {relation} {b}"
        return f"({keeps_a}) ? {a} : {b}"

    def clamp(self, x: str, low: float, high: float) -> str:
        for bound, relation, unbounded in (low, "<", -math.inf), (high, ">", math.inf):
            if bound == unbounded:
                continue
            limit = self.number(bound)
            if self._is_gpu_byte:
                x = self.let(f"{'max' if relation == '<' else 'min'}({x}, {limit})")
            else:
                x = self.let(f"{x} {relation} {limit} ? {limit} : {x}")
        return x

    def absolute(self, x: str) -> str:
        if self.dtype == FLOAT:
            return f"as_{c_type(FLOAT, self.width)}(as_{c_type(INT, self.width)}({x}) & 0x7FFFFFFF)"
        if self.is_float:
            return f"fabs({x})"
        return f"{x} < {self.number(0)} ? {self.negate(x)} : {x}"

    def nearest(self, x: str) -> str:
        """Halves go to even."""
        if not self.code.target.is_cpu or self.dtype != FLOAT:
            return f"rint({x})"
        floats, ints = (c_type(dtype, self.width) for dtype in (FLOAT, INT))
        self.code.helper(_NEAREST.format(f=floats, i=ints))
        return f"nearest_{floats}({x})"

    def round_float(self, x: str, bits: float, least_exponent: float) -> str:
        """Rounds the bit pattern. Where the steps stop shrinking, adding a large number rounds."""
        unsigned = Math(self.code, np.dtype(f"u{self.dtype.itemsize}"), self.width)
        as_bits, as_floats = (f"as_{c_type(m.dtype, self.width)}" for m in (unsigned, self))
        dropped = np.finfo(self.dtype).nmant - int(bits)
        shift, one = unsigned.number(dropped), unsigned.number(1)
        size = self.let(self.absolute(x))
        # Without fraction bits, the last digit is the leading 1.
        last_digit = f"(({as_bits}({size}) >> {shift}) & {one})" if bits else one
        below_half = unsigned.number(2 ** (dropped - 1) - 1)
        raised = unsigned.let(f"{as_bits}({size}) + {below_half} + {last_digit}")
        normal = self.let(f"{as_floats}(({raised} >> {shift}) << {shift})")
        large, edge = (self.number(2.0 ** (least_exponent + n)) for n in (dropped, 1))
        rounded = self.let(f"{size} < {edge} ? {size} + {large} - {large} : {normal}")
        sign = f"({as_bits}({x}) ^ {as_bits}({size}))"
        return f"{x} == {x} ? {as_floats}({as_bits}({rounded}) | {sign}) : {x}"

    def exp(self, x: str) -> str:
        return self.call("exp", x)

    def erf(self, x: str) -> str:
        """A GPU's own takes so many instructions that a GELU outlasts the product before it."""
        if self.dtype != FLOAT or ptx.RECIPROCAL not in self.code.target.features:
            return self.call("erf", x)
        self.code.helper(ptx.DEFINITIONS[ptx.RECIPROCAL])
        self.code.helper(ptx.QUICK_ERF)
        return self.call_by_lanes("quick_erf", x)

    def sigmoid(self, x: str) -> str:
        decay, one = self.let(self.exp(f"-({self.absolute(x)})")), self.number(1)
        return f"({x} < {self.number(0)} ? {decay} : {one}) / ({one} + {decay})"

    def fake_quantize(self, x: str, scale: float, low: float, high: float) -> str:
        quotient = self.let(f"{x} / {self.number(scale)}")
        steps = self.clamp(self.let(self.nearest(quotient)), low, high)
        return f"{steps} * {self.number(scale)}"


FUNCTIONS: dict[Function, Callable[..., str]] = {
    Function.COPY: lambda m, x: x,
    Function.ADD: lambda m, a, b: m.arithmetic(a, "+", b),
    Function.SUB: lambda m, a, b: m.arithmetic(a, "-", b),
    Function.MUL: lambda m, a, b: m.arithmetic(a, "*", b),
    Function.DIV: Math.divide,
    Function.FMOD: Math.remainder,
    Function.POW: Math.power,
    Function.BIT_AND: lambda m, a, b: f"{a} & {b}",
    Function.BIT_OR: lambda m, a, b: f"{a} | {b}",
    Function.BIT_XOR: lambda m, a, b: f"{a} ^ {b}",
    Function.SHIFT_LEFT: lambda m, x, count: m.shift(x, "<<", count),
    Function.SHIFT_RIGHT: lambda m, x, count: m.shift(x, ">>", count),
    Function.EQUAL: lambda m, a, b: m.truth(f"{a} == {b}"),
    Function.LESS: lambda m, a, b: m.truth(f"{a} < {b}"),
    Function.LESS_EQUAL: lambda m, a, b: m.truth(f"{a} <= {b}"),
    Function.WHERE: Math.where,
    Function.MAX: lambda m, a, b: m.extreme(a, ">", b),
    Function.MIN: lambda m, a, b: m.extreme(a, "<", b),
    Function.PRELU: lambda m, x, slope: f"{x} < {m.number(0)} ? {x} * {slope} : {x}",
    Function.CLAMP: Math.clamp,
    Function.ABS: Math.absolute,
    Function.NEG: Math.negate,
    Function.FLOOR: lambda m, x: f"floor({x})",
    Function.ROUND: Math.nearest,
    Function.ROUND_FLOAT: Math.round_float,
    Function.SQRT: lambda m, x: f"sqrt({x})",
    Function.EXP: Math.exp,
    Function.SIGMOID: Math.sigmoid,
    Function.TANH: lambda m, x: m.call("tanh", x),
    Function.EXPM1: lambda m, x: m.call("expm1", x),
    Function.LOG: lambda m, x: m.call("log", x),
    Function.LOG1P: lambda m, x: m.call("log1p", x),
    Function.SIN: lambda m, x: m.wave("sin", x),
    Function.COS: lambda m, x: m.wave("cos", x),
    Function.TAN: lambda m, x: m.call_by_lanes("tan", x),
    Function.ASIN: lambda m, x: m.call("asin", x),
    Function.ACOS: lambda m, x: m.call("acos", x),
    Function.ATAN: lambda m, x: m.call("atan", x),
    Function.SINH: lambda m, x: m.call("sinh", x),
    Function.COSH: lambda m, x: m.call("cosh", x),
    Function.ASINH: lambda m, x: m.call("asinh", x),
    Function.ACOSH: lambda m, x: m.call("acosh", x),
    Function.ATANH: lambda m, x: m.call("atanh", x),
    Function.ERF: Math.erf,
    Function.FAKE_QUANTIZE: Math.fake_quantize,
}


def cast(source: Math, x: str, dtype: DType) -> str:
    code, width = source.code, source.width
    if dtype.kind == "b":
        return source.truth(f"{x} != {source.number(0)}")
    if source.is_float and dtype.kind != "f":
        number = source.let(f"{x} == {x} ? {x} : {source.number(0)}")
        if dtype.itemsize > 2:
            return f"convert_{c_type(dtype, width)}_sat({number})"
        # Floats hold the limits of a narrow type, so it saturates without a call.
        held = source.clamp(number, lowest(dtype), highest(dtype))
        return code.convert(code.convert(held, source.dtype, INT, width), INT, dtype, width)
    return code.convert(x, source.dtype, dtype, width)


def narrowed(source: Math, x: str, dtype: DType) -> str:
    """The cast of floats that an int can hold. A CPU saturates in the instruction that packs."""
    code, width = source.code, source.width
    ints = Math(code, INT, width)
    whole = ints.let(code.convert(x, source.dtype, INT, width))
    return code.convert(ints.clamp(whole, lowest(dtype), highest(dtype)), INT, dtype, width)


def batch_norm(m: Math, operands: Sequence[str], epsilon: float) -> str:
    x, gamma, beta, mean, variance = operands
    scale = m.let(f"{gamma} * rsqrt({variance} + {m.number(epsilon)})")
    return f"({x} - {mean}) * {scale} + {beta}"
