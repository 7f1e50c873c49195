"""Resampling."""

import enum
from dataclasses import dataclass
from fractions import Fraction

from twinfer.graph.ops.base import Op, require, require_float
from twinfer.graph.types import TensorType


class Interpolation(enum.Enum):
    NEAREST = "nearest"
    LINEAR = "linear"
    CUBIC = "cubic"


class Nearest(enum.Enum):
    """How a source coordinate becomes an index."""

    FLOOR = "floor"
    CEIL = "ceil"
    HALF_DOWN = "half_down"
    HALF_UP = "half_up"


@dataclass(frozen=True)
class Sampling:
    """Output o of `size` samples the source at `start` + o × `step`, exactly.

    Every coordinate mode of every format is such a line. A `stretch` above 1 widens the
    filter by that factor, which antialiases.
    """

    size: int
    step: Fraction
    start: Fraction = Fraction(0)
    stretch: Fraction = Fraction(1)


@dataclass(frozen=True)
class Resize(Op):
    """One sampling for each axis, or None for an axis that is kept.

    A tap beyond the edge reads the edge, or is dropped under `exclude_outside`. The weights of
    one axis are scaled to sum to 1, and a tap of weight 0 is not read. With `extrapolation`, an
    output whose coordinate lies outside [0, extent − 1] on any axis takes that value.
    """

    axes: tuple[Sampling | None, ...]
    interpolation: Interpolation = Interpolation.NEAREST
    nearest: Nearest = Nearest.FLOOR
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    extrapolation: float | None = None

    def _infer(self, x: TensorType) -> TensorType:
        require(len(self.axes) == x.rank, f"{len(self.axes)} axes do not fit {x}")
        if self.interpolation is not Interpolation.NEAREST:
            require_float(x)
        for sampling, extent in zip(self.axes, x.shape):
            if sampling:
                require(sampling.size >= 0 and extent > 0, f"cannot resize {x} to {sampling.size}")
                require(sampling.stretch >= 1, "a filter cannot be narrowed")
        return x.with_shape(tuple(s.size if s else n for s, n in zip(self.axes, x.shape)))
