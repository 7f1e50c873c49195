"""Reductions and softmax, stated over a sweep along the reduced axes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Shape
from twinfer_accel.kernels.code import splat
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, unflatten

Combine: TypeAlias = Callable[[Math, str, str], str]
Term: TypeAlias = Callable[[Point], str]

_FOLDS: dict[Reduction, tuple[float, Combine]] = {
    Reduction.SUM: (0, lambda m, a, b: m.arithmetic(a, "+", b)),
    Reduction.MEAN: (0, lambda m, a, b: m.arithmetic(a, "+", b)),
    Reduction.MAX: (-math.inf, lambda m, a, b: m.extreme(a, ">", b)),
    Reduction.MIN: (math.inf, lambda m, a, b: m.extreme(a, "<", b)),
}


class Rows:
    """The anchor's input, seen as a row of `length` elements at each point of `kept`."""

    def __init__(self, kernel: Fused) -> None:
        op = kernel.anchor.op
        assert isinstance(op, ops.Reduce | ops.Softmax)
        self.axes = sorted(op.axes) if isinstance(op, ops.Reduce) else [op.axis]
        shape = kernel.shape(kernel.anchor.sources[0])
        self.extents: Shape = tuple(shape[axis] for axis in self.axes)
        self.kept: Shape = tuple(1 if axis in self.axes else n for axis, n in enumerate(shape))
        self.length = math.prod(self.extents)
        long_axes = [axis for axis, extent in enumerate(shape) if extent > 1]
        self.is_innermost = bool(long_axes) and long_axes[-1] in self.axes

    def element(self, row: Point, position: Index) -> Point:
        coords = list(row.coords)
        for axis, coord in zip(self.axes, unflatten(position, self.extents)):
            coords[axis] = coord
        return row.at(coords)


class Sweep(ABC):
    """How one row, or a vector of rows, is visited."""

    def __init__(self, kernel: Fused, rows: Rows, row: Point) -> None:
        self.kernel, self.rows, self.row = kernel, rows, row
        self.math = kernel.math(kernel.anchor.sources[0], row)

    @abstractmethod
    def each(self, visit: Callable[[Point], None]) -> None: ...

    @abstractmethod
    def fold(self, identity: float, combine: Combine, term: Term) -> str:
        """Name the combination of `term` over the row, in the width of `row`."""

    def once(self) -> list[str]:
        """The conditions under which this work-item stores the row's result."""
        return []

    def spread(self, folded: str, point: Point) -> str:
        """A folded value in the width of one of the row's points."""
        return folded if self.row.width > 1 else splat(folded, self.math.dtype, point.width)


class SerialSweep(Sweep):
    def each(self, visit: Callable[[Point], None]) -> None:
        with self.kernel.code.loop("at", self.rows.length) as position:
            visit(self.rows.element(self.row, position))

    def fold(self, identity: float, combine: Combine, term: Term) -> str:
        m = self.math
        total = m.let(m.number(identity))
        self.each(lambda point: m.code.line(f"{total} = {combine(m, total, term(point))};"))
        return total


def write_row(sweep: Sweep) -> None:
    kernel, m = sweep.kernel, sweep.math
    op, x = kernel.anchor.op, kernel.anchor.sources[0]

    def element(point: Point) -> str:
        return kernel.value(x, point)

    if isinstance(op, ops.Reduce):
        result = sweep.fold(*_FOLDS[op.reduction], element)
        if op.reduction is Reduction.MEAN:
            result = m.let(f"{result} / {m.number(sweep.rows.length)}")
        with kernel.code.when(sweep.once()):
            kernel.finish(sweep.row, result)
        return
    peak = sweep.fold(*_FOLDS[Reduction.MAX], element)

    def power(point: Point) -> str:
        wide = kernel.math(x, point)
        return wide.let(wide.exp(wide.let(f"{element(point)} - {sweep.spread(peak, point)}")))

    total = sweep.fold(*_FOLDS[Reduction.SUM], power)
    sweep.each(
        lambda point: kernel.finish(
            point, kernel.math(x, point).let(f"{power(point)} / {sweep.spread(total, point)}")
        )
    )
