"""Maximum and average over a sliding window."""

from dataclasses import dataclass

from twinfer.graph.ops.base import Op, require, require_float
from twinfer.graph.ops.window import Pads, Window
from twinfer.graph.types import DataLayout, TensorType


@dataclass(frozen=True)
class Pool(Op):
    """One result for each position of a window. Ceil mode is extra padding at the end."""

    window: Window
    layout: DataLayout = DataLayout.NCHW

    def _infer(self, x: TensorType) -> TensorType:
        require(x.rank == len(self.window.kernel) + 2, f"the window does not fit {x}")
        batch, channels, extents = self.layout.unpack(x.shape)
        return x.with_shape(self.layout.pack(batch, channels, self.window.positions(extents)))


@dataclass(frozen=True)
class MaxPool(Pool):
    """The maximum. Padding reads as the type's lowest value, −∞ for floats. NaN propagates."""


@dataclass(frozen=True)
class AveragePool(Pool):
    """The sum over a divisor: the taps on the input and on `counted` padding, or at least 1."""

    counted: Pads = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "counted", self.counted or ((0, 0),) * len(self.window.kernel))

    def _infer(self, x: TensorType) -> TensorType:
        require_float(x)
        require(len(self.counted) == len(self.window.kernel), "counted pads differ in rank")
        return super()._infer(x)
