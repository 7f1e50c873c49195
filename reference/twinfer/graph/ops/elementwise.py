"""Primitives that compute each element from the same element of each operand."""

import enum
import math
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from twinfer.errors import GraphError
from twinfer.graph.ops.base import Op, require, require_axis, require_float, require_one_dtype
from twinfer.graph.types import DType, Shape, TensorType


class Function(enum.Enum):
    """Each row: name, operands, parameters, and the NumPy kinds of type that it takes."""

    COPY = "copy", 1, 0, "fiub"
    ADD = "add", 2, 0, "fiu"
    SUB = "sub", 2, 0, "fiu"
    MUL = "mul", 2, 0, "fiu"
    DIV = "div", 2, 0, "fiu"
    """Integers truncate towards zero, and for them a zero divisor is an `OperandError`."""
    FMOD = "fmod", 2, 0, "fiu"
    """The remainder with the sign of the dividend. A zero divisor is treated as in `DIV`."""
    POW = "pow", 2, 0, "fiu"
    """As C's pow. An integer power with a negative exponent truncates towards zero."""
    MAX = "max", 2, 0, "fiub"
    MIN = "min", 2, 0, "fiub"
    BIT_AND = "bit_and", 2, 0, "iu"
    BIT_OR = "bit_or", 2, 0, "iu"
    BIT_XOR = "bit_xor", 2, 0, "iu"
    SHIFT_LEFT = "shift_left", 2, 0, "iu"
    SHIFT_RIGHT = "shift_right", 2, 0, "iu"
    """It extends the sign. Either way, a negative or too large count shifts out all the bits."""
    EQUAL = "equal", 2, 0, "fiub"
    LESS = "less", 2, 0, "fiub"
    LESS_EQUAL = "less_equal", 2, 0, "fiub"
    WHERE = "where", 3, 0, "fiub"
    """The second operand where the first, a boolean, holds; else the third."""
    PRELU = "prelu", 2, 0, "f"
    """x where it is not negative, else x × slope."""
    CLAMP = "clamp", 1, 2, "fiu"
    """min(max(x, low), high). Either parameter may be infinite."""
    ABS = "abs", 1, 0, "fiu"
    NEG = "neg", 1, 0, "fi"
    FLOOR = "floor", 1, 0, "f"
    ROUND = "round", 1, 0, "f"
    """Half to even."""
    ROUND_FLOAT = "round_float", 1, 2, "f"
    """To a float of (fraction bits, least exponent), ties to even. It has no largest exponent."""
    SQRT = "sqrt", 1, 0, "f"
    EXP = "exp", 1, 0, "f"
    EXPM1 = "expm1", 1, 0, "f"
    LOG = "log", 1, 0, "f"
    LOG1P = "log1p", 1, 0, "f"
    SIN = "sin", 1, 0, "f"
    COS = "cos", 1, 0, "f"
    TAN = "tan", 1, 0, "f"
    ASIN = "asin", 1, 0, "f"
    ACOS = "acos", 1, 0, "f"
    ATAN = "atan", 1, 0, "f"
    SINH = "sinh", 1, 0, "f"
    COSH = "cosh", 1, 0, "f"
    ASINH = "asinh", 1, 0, "f"
    ACOSH = "acosh", 1, 0, "f"
    ATANH = "atanh", 1, 0, "f"
    ERF = "erf", 1, 0, "f"
    SIGMOID = "sigmoid", 1, 0, "f"
    TANH = "tanh", 1, 0, "f"
    FAKE_QUANTIZE = "fake_quantize", 1, 3, "f"
    """scale × clamp(x / scale rounded half to even, low, high), for (scale, low, high)."""

    def __init__(self, label: str, operands: int, parameters: int, kinds: str) -> None:
        self.label = label
        self.operands = operands
        self.parameters = parameters
        self.kinds = kinds

    def __repr__(self) -> str:
        return f"Function.{self.name}"


COMPARISONS = frozenset({Function.EQUAL, Function.LESS, Function.LESS_EQUAL})
"""The functions whose result is boolean."""
STEP_FUNCTIONS = COMPARISONS | {
    Function.FAKE_QUANTIZE,
    Function.FLOOR,
    Function.FMOD,
    Function.ROUND,
    Function.ROUND_FLOAT,
}
"""These can turn a last bit of an operand into another result."""
TRANSCENDENTALS = frozenset(
    {
        *(Function.EXP, Function.EXPM1, Function.LOG, Function.LOG1P, Function.POW),
        *(Function.SIN, Function.COS, Function.TAN, Function.ASIN, Function.ACOS, Function.ATAN),
        *(Function.SINH, Function.COSH, Function.TANH),
        *(Function.ASINH, Function.ACOSH, Function.ATANH),
        *(Function.SIGMOID, Function.ERF),
    }
)
"""Each runtime approximates these in its own way."""


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's, which cannot say why it refuses a negative or a huge extent."""
    result = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [extent for extent in extents if extent != 1] or [1]
        if first < 0 or any(other != first for other in others):
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise GraphError(f"shapes {listed} do not broadcast")
        result.append(first)
    return tuple(reversed(result))


@dataclass(frozen=True)
class Elementwise(Op):
    """Operands broadcast as in NumPy. NaN propagates; integers wrap.

    Parameters of a float function count as values of the operands' type.
    """

    function: Function
    parameters: tuple[float, ...] = ()
    arity = (1, None)

    def _infer(self, *operands: TensorType) -> TensorType:
        function = self.function
        require(len(operands) == function.operands, f"takes {function.operands} operands")
        require(
            len(self.parameters) == function.parameters, f"takes {function.parameters} parameters"
        )
        require(not any(map(math.isnan, self.parameters)), "a parameter is NaN")
        if function is Function.ROUND_FLOAT:
            bits, exponent = self.parameters
            fits = bits in range(23) and exponent in range(-127, 64)
            require(fits, f"there is no float of {bits} bits from the exponent {exponent}")
        values = operands
        if function is Function.WHERE:
            require(operands[0].dtype.kind == "b", f"{operands[0]} is no condition")
            values = operands[1:]
        require_one_dtype(values)
        require(values[0].dtype.kind in function.kinds, f"cannot take {values[0]}")
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        if function in COMPARISONS:
            return TensorType(shape, np.dtype(bool))
        return values[0].with_shape(shape)

    @property
    def label(self) -> str:
        return self.function.label.title().replace("_", "")


@dataclass(frozen=True)
class Cast(Op):
    """Floats become integers by truncation, saturating, with NaN as 0. Integers wrap."""

    dtype: DType

    def _infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, np.dtype(self.dtype))


@dataclass(frozen=True)
class BatchNorm(Op):
    """(x − mean) × γ / √(variance + ε) + β along `axis`. Operands: x, γ, β, mean, variance."""

    axis: int
    epsilon: float
    arity = (5, 5)

    def _infer(self, x: TensorType, *statistics: TensorType) -> TensorType:
        require_float(x)
        require_axis(self.axis, x)
        require_one_dtype([x, *statistics])
        for vector in statistics:
            require(vector.shape == (x.shape[self.axis],), f"{vector} does not fit {x}")
        return x


class Rounding(enum.Enum):
    """How x × multiplier × 2^(shift − 31) becomes an integer."""

    DOUBLE = "double"
    """x × 2^max(shift, 0) wraps to 32 bits. Its product over 2^31 rounds half up and saturates.
    That over 2^max(−shift, 0) rounds half away from zero."""
    SINGLE = "single"
    """The exact value rounds half up, and saturates."""


@dataclass(frozen=True)
class Rescale(Op):
    """Fixed-point scaling. Operands: x, multiplier and shift, all int32, which broadcast.

    The shift is clamped to [−31, 30].
    """

    rounding: Rounding
    arity = (3, 3)

    def _infer(self, *operands: TensorType) -> TensorType:
        for operand in operands:
            require(operand.dtype == np.int32, f"needs int32, not {operand}")
        return TensorType(broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype)
