"""What the pointwise schedules of both kinds of device share."""

import math
from collections.abc import Callable
from typing import TypeAlias

from twinfer.graph.types import Shape
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, Variable, unflatten

Body: TypeAlias = Callable[[Fused, Point], None]
"""Writes all the work of one point."""


def whole_anchor(kernel: Fused, point: Point) -> None:
    """The body of an anchor that has no schedule of its own."""
    kernel.finish(point, kernel.compute(kernel.anchor, point))


class Space:
    """A shape as `outer` rows of `inner` elements, along which vectors run.

    A row is as many trailing axes as keeps the most vectors whole, so a dense tensor is one row.
    """

    def __init__(self, kernel: Fused, shape: Shape, body: Body) -> None:
        self._shape = shape
        long_axes = [axis for axis, extent in enumerate(shape) if extent > 1] or [0]

        def split_vectors(axis: int) -> int:
            self._split_at(axis)
            trial = kernel.scratch()
            outer = Index.of(Variable("outer", self.outer))
            body(trial, self.point(outer, Variable("inner", self.inner), 2))
            return trial.split_vectors

        counts = {axis: split_vectors(axis) for axis in long_axes if len(long_axes) > 1}
        best = min(counts, key=counts.__getitem__, default=long_axes[0])
        self.split_vectors = counts.get(best, 0)
        """How many of a point's vectors go lane by lane, if there was a choice of rows."""
        self._split_at(best)

    def _split_at(self, axis: int) -> None:
        self._axis = axis
        self.outer, self.inner = math.prod(self._shape[:axis]), math.prod(self._shape[axis:])

    def point(self, outer: Index, inner: Variable, width: int) -> Point:
        leading = unflatten(outer, self._shape[: self._axis])
        trailing = unflatten(Index.of(inner), self._shape[self._axis :])
        return Point((*leading, *trailing), inner, width)
