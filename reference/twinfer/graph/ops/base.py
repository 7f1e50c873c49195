"""The base of all primitives."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from twinfer.errors import GraphError
from twinfer.graph.types import TensorType


class Op:
    """A primitive with its attributes: a frozen value that knows its result types."""

    arity: ClassVar[tuple[int, int | None]] = (1, 1)
    """The fewest and the most operands."""
    _infer: ClassVar[Callable[..., TensorType | tuple[TensorType, ...]]]
    """The method that checks the operands, one a parameter, and gives the type of each result."""

    def result_types(self, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
        """The types of the results. Raises `GraphError` if the operands do not fit."""
        fewest, most = self.arity
        require(
            fewest <= len(operands) and (most is None or len(operands) <= most),
            f"cannot take {len(operands)} operands",
        )
        results = self._infer(*operands)
        return results if isinstance(results, tuple) else (results,)

    @property
    def label(self) -> str:
        """A short name for reports."""
        return type(self).__name__


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise GraphError(complaint)


def require_axis(axis: int, operand: TensorType) -> None:
    require(0 <= axis < operand.rank, f"axis {axis} is outside {operand}")


def require_one_dtype(operands: Sequence[TensorType]) -> None:
    if len({operand.dtype for operand in operands}) != 1:
        raise GraphError(f"operands differ in type: {', '.join(map(str, operands))}")


def require_float(operand: TensorType) -> None:
    require(operand.dtype.kind == "f", f"needs floats, not {operand}")
