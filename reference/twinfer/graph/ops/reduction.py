"""Primitives that combine all elements along some axes."""

import enum
from dataclasses import dataclass

from twinfer.graph.ops.base import Op, require, require_axis, require_float
from twinfer.graph.types import TensorType


class Reduction(enum.Enum):
    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


@dataclass(frozen=True)
class Reduce(Op):
    """Reduced axes stay, with extent 1. NaN propagates."""

    reduction: Reduction
    axes: tuple[int, ...]

    def _infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require_float(x)
        require(len(set(self.axes)) == len(self.axes), f"axes {list(self.axes)} repeat")
        for axis in self.axes:
            require_axis(axis, x)
        return x.with_shape(tuple(1 if i in self.axes else n for i, n in enumerate(x.shape)))

    @property
    def label(self) -> str:
        return f"Reduce{self.reduction.value.title()}"


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def _infer(self, *operands: TensorType) -> TensorType:
        require_float(operands[0])
        require_axis(self.axis, operands[0])
        return operands[0]
