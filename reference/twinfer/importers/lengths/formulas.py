"""A builder that does a model's `Shape` arithmetic on lengths."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.lengths import Length, has_length, present, product_of
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Function
from twinfer.graph.ops.base import require_one_dtype
from twinfer.graph.types import Array, DType, Shape, TensorType
from twinfer.importers.folding import FoldingBuilder
from twinfer.numpy_backend.operators import OPERATORS

_LONGEST_FORMULA = 64
_WHOLE = ("bool", "int32", "int64")
_MOVES = (ops.Broadcast, ops.Concat, ops.Gather, ops.Reshape, ops.Slice, ops.Split, ops.Transpose)
_FUNCTIONS: dict[Function, Callable[..., Any]] = {
    Function.ABS: abs,
    Function.ADD: operator.add,
    Function.CLAMP: lambda x, low, high: _clamped(x, low, high),
    Function.COPY: lambda x: x,
    Function.DIV: lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1),
    Function.EQUAL: operator.eq,
    Function.LESS: operator.lt,
    Function.LESS_EQUAL: operator.le,
    Function.MAX: max,
    Function.MIN: min,
    Function.MUL: operator.mul,
    Function.NEG: operator.neg,
    Function.SUB: operator.sub,
    Function.WHERE: lambda condition, a, b: a if condition else b,
}


@dataclass(frozen=True, eq=False)
class Formula(ops.Op):
    """A few integers, of which some are lengths. Only an import holds this primitive."""

    numbers: Array
    dtype: DType
    arity = (0, 0)

    def _infer(self) -> TensorType:
        return TensorType(self.numbers.shape, self.dtype)


@dataclass(frozen=True, eq=False)
class Count(ops.Op):
    """0, 1, 2 and so on, below a length. Only an import holds this primitive."""

    extent: int
    arity = (0, 0)

    def _infer(self) -> TensorType:
        return TensorType((self.extent,), np.dtype(np.int64))


@dataclass(frozen=True, eq=False)
class Corner(ops.Op):
    """What `FoldingBuilder.corner` gives. Only an import holds this primitive."""

    shape: Shape
    dtype: DType
    make: Callable[[Shape], Array]
    arity = (0, 0)

    def _infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


@dataclass(frozen=True, eq=False)
class Append(ops.Op):
    """What `recipes.caches.appended` gives. Only an import holds this primitive."""

    length: int
    axis = 2
    arity = (3, 3)

    def _infer(self, past: TensorType, new: TensorType, starts: TensorType) -> TensorType:
        require_one_dtype((past, new))
        return past.with_shape((*past.shape[:2], self.length, past.shape[3]))


FOLLOWED = (
    *_MOVES,
    Append,
    Corner,
    Count,
    Formula,
    ops.BatchNorm,
    ops.Cast,
    ops.Conv,
    ops.ConvTranspose,
    ops.CumSum,
    ops.Elementwise,
    ops.GatherElements,
    ops.MatMul,
    ops.Pad,
    ops.Reduce,
    ops.Softmax,
    ops.TopIndices,
)
"""The primitives that may have a length in a shape or an attribute. Any other fixes it."""


def lengths_in(value: object) -> list[Length]:
    """Those in a shape, or among an operator's attributes, at any depth."""
    if isinstance(value, Length):
        return [value]
    if is_dataclass(value):
        value = tuple(vars(value).values())
    return [x for part in value for x in lengths_in(part)] if isinstance(value, tuple) else []


def fix(extents: object) -> None:
    """Start the import again with the present values, if `extents` holds any length."""
    if lengths := lengths_in(extents):
        lengths[0].variables.fix(*map(product_of, lengths))


class FormulaBuilder(FoldingBuilder):
    """Keeps a short list of lengths as a `Formula`, and works out what follows from such lists."""

    def admit(self, shape: Sequence[int], dtype: DType) -> None:
        """A tensor with a length is held to the limits once it has a capacity."""
        super().admit([1 if isinstance(n, Length) else n for n in shape], dtype)

    def numbers(self, numbers: ArrayLike, dtype: DType) -> str:
        listed = np.array(numbers, object) if not isinstance(numbers, np.ndarray) else numbers
        if listed.dtype != object or not has_length(listed.flat):
            return super().numbers(numbers, dtype)
        formula = self.add(Formula(listed, np.dtype(np.int64)), node=self.origin)
        if dtype == np.int64:
            return formula
        return self.add(ops.Cast(dtype), formula, node=self.origin)

    def count(self, extent: int) -> str:
        if isinstance(extent, Length):
            return self.add(Count(extent), node=self.origin)
        return super().count(extent)

    def corner(self, shape: Shape, dtype: DType, make: Callable[[Shape], Array]) -> str:
        if has_length(shape):
            return self.add(Corner(shape, dtype, make), node=self.origin)
        return super().corner(shape, dtype, make)

    def formula(self, tensor: str) -> Array | None:
        """If the call allows, whole numbers that are computed at run time are new lengths."""
        declared, counted = self.types[tensor], self.arguments and self.arguments.counted
        if (known := self._known_formula(tensor)) is not None or not counted:
            return known
        if tensor in self.constants or declared.dtype.kind != "i" or has_length(declared.shape):
            return None
        if declared.size > _LONGEST_FORMULA:
            return None
        numbers = self._predicted(tensor).ravel().tolist()
        return np.array(counted(self._confirmed(tensor, "counted"), numbers), object)

    def _known_formula(self, tensor: str) -> Array | None:
        node = self.producer(tensor)
        return node.op.numbers if node and isinstance(node.op, Formula) else None

    def elements(self, tensor: str) -> Array | None:
        """Elements that follow from lengths alone are known once those are fixed."""
        found: list[object] = []
        pending, seen = [tensor], {tensor}
        while pending:
            name = pending.pop()
            if node := self.producer(name):
                found += node.op.numbers.flat if isinstance(node.op, Formula) else [node.op]
                pending += set(node.inputs) - seen
                seen.update(node.inputs)
            elif name not in self.constants:
                fix(self.types[tensor].shape if self.arguments else ())
                return super().elements(tensor) if self.arguments else None
        fix(tuple(found))
        return self.constants.get(tensor)

    def _admit_whole(self, network: Network) -> None:
        """That waits for its capacities."""

    def _results(self, op: ops.Op, operands: Sequence[Array]) -> Sequence[Array]:
        match op:
            case Formula(numbers, dtype):
                return [np.array(present(tuple(numbers.flat)), dtype).reshape(numbers.shape)]
            case Count(extent):
                return [np.arange(present(extent), dtype=np.int64)]
            case Corner(shape, _, make):
                return [make(present(shape))]
            case Append():
                raise UnsupportedError("after a cache")
        return super()._results(present(op), operands)

    def _declare(self, names: Sequence[str], types: Sequence[TensorType]) -> None:
        if any(has_length(declared.shape) for declared in types):
            NetworkBuilder._declare(self, names, types)
        else:
            super()._declare(names, types)

    def _append(self, node: Node) -> None:
        shapes = tuple(self.types[name].shape for name in (*node.inputs, *node.outputs))
        if node.inputs and not (any(map(has_length, shapes)) or lengths_in(node.op)):
            if not self._fold_formulas(node):
                super()._append(node)
            return
        if type(node.op) not in FOLLOWED:
            fix((node.op, shapes))
        if isinstance(node.op, ops.Elementwise | ops.Filter | ops.TopIndices):
            fix(node.op)
        if isinstance(node.op, ops.Filter):
            # An image would have spare room on both its axes, which costs too much.
            x, *weights, _ = shapes
            fix((x[:2] if len(x) == 3 else x, *weights))
        self._keep(node)

    def _fold_formulas(self, node: Node) -> bool:
        """Work out a node of formulas and constants, if its results are short lists too."""
        types = [self.types[name] for name in (*node.inputs, *node.outputs)]
        if any(x.size > _LONGEST_FORMULA or x.dtype.name not in _WHOLE for x in types):
            return False
        operands = [self.constants.get(name, self._known_formula(name)) for name in node.inputs]
        known = [x for x in operands if x is not None]
        if len(known) < len(operands) or all(x.dtype != object for x in known):
            return False
        results = _evaluated(node.op, known)
        for name, result in zip(node.outputs, results):
            dtype = self.types[name].dtype
            if dtype.kind == "b" or not has_length(result.flat):
                self.constants[name] = result.astype(dtype)
                self.constants[name].flags.writeable = False
            else:
                self._append(Node(Formula(result, dtype), (), (name,), node.origin))
        return bool(results)


def _evaluated(op: ops.Op, operands: list[Array]) -> list[Array]:
    """The results as arrays of objects, or none for a primitive that is left to run time."""
    if isinstance(op, ops.Gather) and operands[1].dtype == object:
        return []
    if isinstance(op, _MOVES):
        results = OPERATORS[type(op)](op, *operands)
    elif isinstance(op, ops.Cast):
        results = operands[0]
    elif isinstance(op, ops.Reduce) and op.reduction is ops.Reduction.PRODUCT:
        results = np.prod(operands[0], op.axes, keepdims=True)
    elif isinstance(op, ops.Elementwise) and op.function in _FUNCTIONS:
        arrays = np.broadcast_arrays(*(x.astype(object) for x in operands))
        each = zip(*(x.flat for x in arrays))
        listed = [_FUNCTIONS[op.function](*numbers, *op.parameters) for numbers in each]
        results = np.array(listed, object).reshape(arrays[0].shape)
    else:
        return []
    return [np.array(y, object) for y in (results if isinstance(results, list) else [results])]


def _clamped(x: int, low: float, high: float) -> int:
    x = x if np.isinf(low) else max(x, int(low))
    return x if np.isinf(high) else min(x, int(high))
