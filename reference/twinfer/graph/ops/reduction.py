"""Primitives that combine all elements along some axes."""

import enum
from dataclasses import dataclass

import numpy as np

from twinfer.graph.ops.base import Op, require, require_axis, require_float
from twinfer.graph.types import TensorType


def _require_axes(axes: tuple[int, ...], x: TensorType) -> None:
    require(len(set(axes)) == len(axes), f"axes {list(axes)} repeat")
    for axis in axes:
        require_axis(axis, x)


class Reduction(enum.Enum):
    SUM = "sum"
    MEAN = "mean"
    PRODUCT = "product"
    MAX = "max"
    MIN = "min"


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces `axes` to extent 1. NaN propagates and integers wrap. A mean needs floats."""

    reduction: Reduction
    axes: tuple[int, ...]

    def _infer(self, x: TensorType) -> TensorType:
        kinds = "f" if self.reduction is Reduction.MEAN else "fiu"
        require(x.dtype.kind in kinds, f"cannot take {x}")
        _require_axes(self.axes, x)
        return x.with_shape(tuple(1 if i in self.axes else n for i, n in enumerate(x.shape)))

    @property
    def label(self) -> str:
        return f"Reduce{self.reduction.value.title()}"


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def _infer(self, x: TensorType) -> TensorType:
        require_float(x)
        require_axis(self.axis, x)
        return x


@dataclass(frozen=True)
class Normalize(Op):
    """d / √(mean(d²) + ε), where d = x − mean(x), with both means over `axes`."""

    axes: tuple[int, ...]
    epsilon: float

    def _infer(self, x: TensorType) -> TensorType:
        require_float(x)
        _require_axes(self.axes, x)
        return x


@dataclass(frozen=True)
class CumSum(Op):
    """Output i sums the elements 0 to i along `axis`."""

    axis: int

    def _infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind != "b", "cannot sum booleans")
        require_axis(self.axis, x)
        return x


@dataclass(frozen=True)
class TopIndices(Op):
    """The int64 positions of the `count` largest or smallest along `axis`, best first.

    Of equal elements the earlier wins. NaN counts as larger than any number.
    """

    axis: int
    count: int = 1
    largest: bool = True

    def _infer(self, x: TensorType) -> TensorType:
        require_axis(self.axis, x)
        require(0 <= self.count <= x.shape[self.axis], f"cannot pick {self.count} from {x}")
        shape = (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])
        return TensorType(shape, np.dtype(np.int64))
