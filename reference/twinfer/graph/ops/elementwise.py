"""Primitives that compute each element from the same element of each operand."""

import enum
from dataclasses import dataclass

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
    """Integers truncate towards zero, and a zero divisor gives 0."""
    MAX = "max", 2, 0, "fiu"
    MIN = "min", 2, 0, "fiu"
    PRELU = "prelu", 2, 0, "f"
    """x where it is not negative, else x × slope."""
    CLAMP = "clamp", 1, 2, "fiu"
    """min(max(x, low), high). Either parameter may be infinite."""
    ABS = "abs", 1, 0, "fiu"
    NEG = "neg", 1, 0, "fi"
    FLOOR = "floor", 1, 0, "f"
    SQRT = "sqrt", 1, 0, "f"
    EXP = "exp", 1, 0, "f"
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


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(list(shape)) for shape in shapes)
        raise GraphError(f"shapes {listed} do not broadcast") from None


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
        require_one_dtype(operands)
        require(operands[0].dtype.kind in function.kinds, f"cannot take {operands[0]}")
        return operands[0].with_shape(broadcast_shapes(*(operand.shape for operand in operands)))

    @property
    def label(self) -> str:
        return self.function.label.title().replace("_", "")


@dataclass(frozen=True)
class Cast(Op):
    """Floats become integers by truncation, saturating, with NaN as 0. Integers wrap."""

    dtype: DType

    def _infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, np.dtype(self.dtype))


@dataclass(frozen=True)
class BatchNorm(Op):
    """(x − mean) × γ / √(variance + ε) + β along `axis`. Operands: x, γ, β, mean, variance."""

    axis: int
    epsilon: float
    arity = (5, 5)

    def _infer(self, *operands: TensorType) -> TensorType:
        x, *statistics = operands
        require_float(x)
        require_axis(self.axis, x)
        require_one_dtype(operands)
        for vector in statistics:
            require(vector.shape == (x.shape[self.axis],), f"{vector} does not fit {x}")
        return x
