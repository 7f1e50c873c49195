"""A loop over time, whose size does not depend on the length of the sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from twinfer.graph.ops.base import Op, require
from twinfer.graph.ops.elementwise import Cast, Elementwise, Function
from twinfer.graph.ops.linear import MatMul
from twinfer.graph.ops.movement import Concat, Split
from twinfer.graph.ops.reduction import Reduce, Reduction
from twinfer.graph.types import TensorType

_T = TypeVar("_T")


@dataclass(frozen=True)
class Recur(Op):
    """Operands: sequences [times, rows, n], the first state [rows, width], then weights.

    It gives the state after each trip, as [times, rows, width]. A trip runs the `cell`: primitives
    with the numbers of their operands. The numbers count this operator's own operands, of which a
    sequence stands for its present [rows, n], and then the results so far. The last result is the
    next state.

    No row affects another, so a cell holds for any number of rows. A weight is a vector, a scalar
    or the right factor of a product.
    """

    cell: tuple[tuple[Op, tuple[int, ...]], ...]
    sequences: int = 1
    arity = (2, None)

    def trip(
        self, operands: Sequence[_T], apply: Callable[[Op, list[_T]], Sequence[_T]]
    ) -> list[_T]:
        """All the numbered values of one trip, if `apply` gives each primitive's results."""
        values = list(operands)
        for op, numbers in self.cell:
            require(all(0 <= n < len(values) for n in numbers), f"{op.label} lacks an operand")
            values += apply(op, [values[number] for number in numbers])
        return values

    def trip_types(self, operands: Sequence[TensorType]) -> list[TensorType]:
        """The types of one trip's values."""
        present = [x.with_shape(x.shape[1:]) for x in operands[: self.sequences]]
        return self.trip([*present, *operands[self.sequences :]], lambda op, x: op.result_types(x))

    def _infer(self, *operands: TensorType) -> TensorType:
        require(0 < self.sequences < len(operands) and self.cell, "needs a sequence and a cell")
        *sequences, state = operands[: self.sequences + 1]
        require(state.rank == 2, f"the state {state} is no matrix")
        for x in sequences:
            fits = x.rank == 3 and x.shape[:2] == (sequences[0].shape[0], state.shape[0])
            require(fits, f"the sequence {x} does not fit the state {state}")
        types = self.trip_types(operands)
        require(all(x.dtype != np.float16 for x in types), "cannot loop in float16")
        for op, numbers in self.cell:
            weights = [self.sequences < number < len(operands) for number in numbers]
            keeps_rows = _keeps_rows_apart(op, [types[number] for number in numbers], weights)
            require(keeps_rows, f"its cell cannot hold this {op.label}")
        is_alike = (types[-1].shape, types[-1].dtype) == (state.shape, state.dtype)
        require(is_alike, f"the cell turns the state {state} into {types[-1]}")
        return TensorType((sequences[0].shape[0], *state.shape), state.dtype)


def _keeps_rows_apart(op: Op, operands: Sequence[TensorType], are_weights: list[bool]) -> bool:
    """An integer division does not count, since it could fail."""
    match op:
        case MatMul(zero_point=0):
            return are_weights == [False, True] and operands[1].rank == 2
        case Elementwise(Function.DIV | Function.FMOD) if operands[0].dtype.kind != "f":
            return False
        case Elementwise() | Cast():
            ranks = [x.rank for x, is_weight in zip(operands, are_weights) if is_weight]
            return not all(are_weights) and max(ranks, default=0) <= 1
        case Concat(axis=1) | Split(axis=1) | Reduce(Reduction.MAX | Reduction.MIN, (1,)):
            return not any(are_weights)
    return False
