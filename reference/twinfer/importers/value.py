"""A tensor under construction, with the arithmetic that lets a lowering read like its formula."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from twinfer.errors import GraphError, UnsupportedError
from twinfer.graph import ops
from twinfer.graph.lengths import is_same
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require
from twinfer.graph.small_types import as_held, is_small
from twinfer.graph.types import Array, DType, Shape
from twinfer.importers.folding import FoldingBuilder

Operand: TypeAlias = "Value | float"

_LONGEST_LIST = 2**20
_ON_NUMBERS = (ops.Filter, ops.MatMul, ops.MaxPool, ops.Reduce, ops.CumSum)


@dataclass(frozen=True)
class Value:
    """A tensor of the builder's network. A method that would change nothing adds no node."""

    builder: FoldingBuilder
    name: str
    small_type: DType | None = None
    """The model's type for the elements, if they are held in a wider one. Results lack it."""

    @classmethod
    def of(cls, builder: FoldingBuilder, array: Array, name: str | None = None) -> "Value":
        """A new constant."""
        small_type = array.dtype if is_small(array.dtype) else None
        return cls(builder, builder.constant(as_held(array), name), small_type)

    @property
    def shape(self) -> Shape:
        return self.builder.types[self.name].shape

    @property
    def dtype(self) -> DType:
        return self.builder.types[self.name].dtype

    @property
    def element_type(self) -> DType:
        return self.dtype if self.small_type is None else self.small_type

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.builder.types[self.name].size

    @property
    def is_constant(self) -> bool:
        return self.name in self.builder.constants

    @property
    def producer(self) -> "tuple[ops.Op, list[Value]] | None":
        """The primitive that computes this tensor at run time, and its operands."""
        node = self.builder.producer(self.name)
        if node is None:
            return None
        return node.op, [Value(self.builder, name) for name in node.inputs]

    def array(self, role: str) -> Array:
        """The elements of an operand that the graph depends on. `role` names it in a refusal."""
        elements = self.builder.elements(self.name)
        if elements is None:
            raise UnsupportedError(f"with {role} computed at run time")
        return elements

    def integers(self, role: str) -> tuple[int, ...]:
        """As `array`. While the import follows lengths, some of these may be lengths."""
        if (formula := self.builder.formula(self.name)) is not None:
            return tuple(formula.flat)
        array = self.array(role)
        require(array.dtype.kind in "iu", f"{role} must be integers, not {array.dtype}")
        require(array.size <= _LONGEST_LIST, f"{role} cannot be {array.size} numbers")
        return tuple(array.ravel().tolist())

    def scalar(self, role: str) -> Any:
        array = self.array(role)
        require(array.size == 1, f"{role} must be one number, not {array.size}")
        return array.item()

    def integer(self, role: str) -> int:
        numbers = self.integers(role)
        require(len(numbers) == 1, f"{role} must be one number, not {len(numbers)}")
        return numbers[0]

    def is_true(self) -> bool:
        """Whether a condition holds."""
        require(self.dtype.kind == "b", f"a condition cannot be {self.dtype}")
        return bool(self.scalar("a condition"))

    def require_rank(self, fewest: int, most: float = math.inf) -> None:
        require(fewest <= self.rank <= most, f"it cannot take a tensor of rank {self.rank}")

    def axis(self, axis: int) -> int:
        """An axis counted from either end, as counted from the front."""
        return normalize_axis(axis, self.rank)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> "Value":
        """A new constant, of this tensor's type unless `dtype` is given."""
        dtype = np.dtype(self.dtype if dtype is None else dtype)
        try:
            if is_small(dtype):
                return Value.of(self.builder, np.asarray(value, dtype))
            return Value(self.builder, self.builder.numbers(value, dtype))
        except (OverflowError, ValueError):
            raise GraphError(f"{dtype} cannot hold {value!r}") from None

    def apply(self, op: ops.Op, *others: "Value | None") -> "Value":
        """The result of `op` on this tensor and `others`. None is an operand that is left out."""
        (result,) = self.apply_many(op, *(x for x in others if x is not None))
        return result

    def apply_many(self, op: ops.Op, *others: "Value") -> list["Value"]:
        if self.dtype.kind not in _kinds_taken(op):
            raise UnsupportedError(f"on {self.dtype} tensors")
        operands = (operand.name for operand in (self, *others))
        try:
            names = self.builder.add_many(op, *operands, node=self.builder.origin)
        except GraphError as error:
            # The walk names the model's operator, which says more than the primitive's label.
            cause = str(error).removeprefix(f"{op.label} {self.builder.origin!r}: ")
            raise GraphError(cause) from None
        return [Value(self.builder, name) for name in names]

    def map(self, function: Function, *others: Operand) -> "Value":
        operands = (x if isinstance(x, Value) else self.constant(x) for x in others)
        return self.apply(ops.Elementwise(function), *operands)

    def clamp(self, low: float = -np.inf, high: float = np.inf) -> "Value":
        if (low, high) == (-np.inf, np.inf):
            return self
        return self.apply(ops.Elementwise(Function.CLAMP, (low, high)))

    def where(self, chosen: "Value", otherwise: Operand) -> "Value":
        """`chosen` where this condition holds."""
        otherwise = otherwise if isinstance(otherwise, Value) else chosen.constant(otherwise)
        return self.map(Function.WHERE, chosen, otherwise)

    def widened(self) -> "Value":
        """Half precision as float32, so that a formula of several steps rounds to half once."""
        return self.cast(np.float32 if self.dtype == np.float16 else self.dtype)

    def as_float(self) -> "Value":
        """As float32, or as float64 for the types that float32 cannot hold."""
        return self.cast(np.promote_types(self.dtype, np.float32))

    def cast(self, dtype: DTypeLike) -> "Value":
        """As an ordinary type. `recipes.small_types` converts to the others."""
        if self.dtype == dtype:
            return Value(self.builder, self.name)
        require(not is_small(np.dtype(dtype)), f"its result cannot be {dtype}")
        return self.apply(ops.Cast(np.dtype(dtype)))

    def reshape(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        return self if is_same(shape, self.shape) else self.apply(ops.Reshape(shape))

    def broadcast(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        return self if is_same(shape, self.shape) else self.apply(ops.Broadcast(shape))

    def transpose(self, perm: Iterable[int]) -> "Value":
        perm = tuple(perm)
        return self if perm == tuple(range(self.rank)) else self.apply(ops.Transpose(perm))

    def swap_axes(self, first: int, second: int) -> "Value":
        perm = list(range(self.rank))
        perm[self.axis(first)], perm[self.axis(second)] = self.axis(second), self.axis(first)
        return self.transpose(perm)

    def __add__(self, other: Operand) -> "Value":
        return self if other == 0 else self.map(Function.ADD, other)

    def __sub__(self, other: Operand) -> "Value":
        return self.map(Function.SUB, other)

    def __mul__(self, other: Operand) -> "Value":
        return self if other == 1 else self.map(Function.MUL, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self if other == 1 else self.map(Function.DIV, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.constant(other) / self

    def __lt__(self, other: Operand) -> "Value":
        return self.map(Function.LESS, other)

    def __le__(self, other: Operand) -> "Value":
        return self.map(Function.LESS_EQUAL, other)

    def __neg__(self) -> "Value":
        return self.map(Function.NEG)

    def __abs__(self) -> "Value":
        return self.map(Function.ABS)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def _kinds_taken(op: ops.Op) -> str:
    """The NumPy kinds that `op` takes. A model that needs others is unsupported, not wrong."""
    if isinstance(op, ops.Elementwise):
        return op.function.kinds
    interpolates = isinstance(op, ops.Resize) and op.interpolation is not ops.Interpolation.NEAREST
    averages = isinstance(op, ops.Reduce) and op.reduction is ops.Reduction.MEAN
    if interpolates or averages or isinstance(op, ops.AveragePool | ops.Softmax):
        return "f"
    return "fiu" if isinstance(op, _ON_NUMBERS) else "fiub"
