"""Operators over whole rows, stated over a sweep along the row."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from twinfer.graph import ops
from twinfer.graph.ops import Reduction
from twinfer.graph.types import Shape
from twinfer_accel.kernels.code import splat
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, ceil_div, unflatten
from twinfer_accel.kernels.scalars import INT, LONG, swizzle

ROW_OPERATORS = (ops.CumSum, ops.Normalize, ops.Reduce, ops.Softmax, ops.Suppress, ops.TopIndices)

Combine: TypeAlias = Callable[[Math, str, str], str]
Term: TypeAlias = Callable[[Point], str]

_FOLDS: dict[Reduction, tuple[float, Combine]] = {
    Reduction.SUM: (0, lambda m, a, b: m.arithmetic(a, "+", b)),
    Reduction.PRODUCT: (1, lambda m, a, b: m.arithmetic(a, "*", b)),
    Reduction.MAX: (-math.inf, lambda m, a, b: m.extreme(a, ">", b)),
    Reduction.MIN: (math.inf, lambda m, a, b: m.extreme(a, "<", b)),
}


def across_lanes(m: Math, combine: Combine, vector: str) -> str:
    """Name the combination of a vector's lanes."""
    while m.width > 1:
        m = Math(m.code, m.dtype, m.width // 2)
        vector = m.let(combine(m, vector + swizzle(0, m.width), vector + swizzle(m.width, m.width)))
    return vector


class Rows:
    """The anchor's input, seen as a row of `length` elements at each point of `kept`."""

    def __init__(self, kernel: Fused) -> None:
        op = kernel.anchor.op
        assert isinstance(op, ROW_OPERATORS)
        self.axes = sorted(op.axes) if isinstance(op, ops.Reduce | ops.Normalize) else [op.axis]
        self.is_sequential = isinstance(op, ops.CumSum | ops.Suppress | ops.TopIndices)
        """Whether one work-item must take a row, an element at a time."""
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

    def element(self, point: Point) -> str:
        return self.kernel.value(self.kernel.anchor.sources[0], point)

    def math_at(self, point: Point) -> Math:
        return self.kernel.math(self.kernel.anchor.sources[0], point)

    def mean(self, term: Term) -> str:
        total = self.fold(*_FOLDS[Reduction.SUM], term)
        return self.math.let(f"{total} / {self.math.number(self.rows.length)}")

    def less(self, folded: str, point: Point) -> str:
        """The element at `point`, less a folded value."""
        return self.math_at(point).let(f"{self.element(point)} - {self.spread(folded, point)}")

    def finish_each(self, term: Term, divisor: str) -> None:
        reciprocal = self.math.let(f"{self.math.number(1)} / {divisor}")

        def visit(point: Point) -> None:
            quotient = f"{term(point)} * {self.spread(reciprocal, point)}"
            self.kernel.finish(point, self.math_at(point).let(quotient))

        self.each(visit)

    def keep(self, term: Term) -> tuple[Term, Term]:
        """`term` for one pass over the row, and for a later one, which may recall its values."""
        return term, term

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


def _reduce(sweep: Sweep, op: ops.Reduce) -> None:
    if op.reduction is Reduction.MEAN:
        result = sweep.mean(sweep.element)
    else:
        result = sweep.fold(*_FOLDS[op.reduction], sweep.element)
    with sweep.kernel.code.when(sweep.once()):
        sweep.kernel.finish(sweep.row, result)


def _softmax(sweep: Sweep, op: ops.Softmax) -> None:
    # The peak may pass over a NaN, which still reaches every result through the sum.
    peak = sweep.fold(-math.inf, lambda m, a, b: f"{b} > {a} ? {b} : {a}", sweep.element)

    def power(point: Point) -> str:
        m = sweep.math_at(point)
        return m.let(m.exp(sweep.less(peak, point)))

    first, again = sweep.keep(power)
    sweep.finish_each(again, sweep.fold(*_FOLDS[Reduction.SUM], first))


def _normalize(sweep: Sweep, op: ops.Normalize) -> None:
    m, mean = sweep.math, sweep.mean(sweep.element)

    def square(point: Point) -> str:
        centred = sweep.less(mean, point)
        return sweep.math_at(point).let(f"{centred} * {centred}")

    deviation = m.let(f"sqrt({sweep.mean(square)} + {m.number(op.epsilon)})")
    sweep.finish_each(lambda point: sweep.less(mean, point), deviation)


def _cumulative_sum(sweep: Sweep, op: ops.CumSum) -> None:
    m = sweep.math
    total = m.let(m.number(-0.0))

    def visit(point: Point) -> None:
        m.code.line(f"{total} = {m.arithmetic(total, '+', sweep.element(point))};")
        sweep.kernel.finish(point, total)

    sweep.each(visit)


def _top_indices(sweep: Sweep, op: ops.TopIndices) -> None:
    """Each pick is the best of what ranks below the pick before."""
    m, code = sweep.math, sweep.kernel.code

    def beats(a: str, b: str) -> str:
        a, b = (a, b) if op.largest else (b, a)
        return f"({a} > {b} || ({a} != {a} && {b} == {b}))" if m.is_float else f"({a} > {b})"

    last, last_at = m.let(m.number(0)), code.let(INT, 1, "-1")
    with code.loop("pick", op.count) as pick:
        best, best_at = m.let(m.number(0)), code.let(INT, 1, "-1")

        def visit(point: Point) -> None:
            value, at = sweep.element(point), point.coords[op.axis]
            below = f"{beats(last, value)} || (!{beats(value, last)} && {at} > {last_at})"
            with code.when(
                [f"({last_at} < 0 || {below})", f"({best_at} < 0 || {beats(value, best)})"]
            ):
                code.line(f"{best} = {value}; {best_at} = {at};")

        sweep.each(visit)
        code.line(f"{last} = {best}; {last_at} = {best_at};")
        row = sweep.row.coords
        place = sweep.row.at((*row[: op.axis], pick, *row[op.axis + 1 :]))
        sweep.kernel.finish(place, code.let(LONG, 1, best_at))


def _suppress(sweep: Sweep, op: ops.Suppress) -> None:
    """A pass for each pick rules out what overlaps the last one, and finds the best of the rest."""
    kernel, m, code = sweep.kernel, sweep.math, sweep.kernel.code
    (image, kind, _), length = sweep.row.coords, sweep.rows.length

    def corners(box: Index) -> list[str]:
        points = (Point((image, box, Index.of(side))) for side in range(4))
        return [kernel.value(kernel.anchor.sources[1], point) for point in points]

    def area(top: str, left: str, bottom: str, right: str) -> str:
        sides = (
            m.clamp(m.let(f"{b} - {a}"), 0, math.inf) for a, b in ((top, bottom), (left, right))
        )
        return m.let(" * ".join(sides))

    def overlap(a: list[str], b: list[str]) -> str:
        shared = area(*(m.let(m.extreme(x, relation, y)) for x, relation, y in zip(a, ">><<", b)))
        return m.let(f"{shared} / ({area(*a)} + {area(*b)} - {shared})")

    gone = code.name("gone")  # A bit for each box.
    code.line(f"uint {gone}[{ceil_div(length, 32)}];")
    with code.loop("word", ceil_div(length, 32)) as word:
        code.line(f"{gone}[{word}] = 0;")
    last = code.let(INT, 1, "-1")
    with code.loop("pick", op.count, unroll=1) as pick:
        best, best_at = m.let(m.number(-math.inf)), code.let(INT, 1, "-1")
        with code.when([f"({pick} == 0 || {last} >= 0)"]):
            picked = corners(code.index("picked", f"{last} < 0 ? 0 : {last}", length))

            def visit(point: Point) -> None:
                at, score = point.coords[op.axis], sweep.element(point)
                word, bit = f"{gone}[({at}) >> 5]", f"(1u << (({at}) & 31))"
                with code.when([f"{score} > -INFINITY", f"!({word} & {bit})"]):
                    covered = f"{overlap(picked, corners(at))} > {m.number(op.threshold)}"
                    code.line(f"if ({last} >= 0 && ({at} == {last} || {covered})) {word} |= {bit};")
                    code.line(
                        f"else if ({score} > {best}) {{ {best} = {score}; {best_at} = {at}; }}"
                    )

            sweep.each(visit)
        code.line(f"{last} = {best_at};")
        kernel.finish(sweep.row.at((image, kind, pick)), code.let(LONG, 1, best_at))


_WRITERS: dict[type[ops.Op], Callable[[Sweep, Any], None]] = {
    ops.CumSum: _cumulative_sum,
    ops.Normalize: _normalize,
    ops.Reduce: _reduce,
    ops.Softmax: _softmax,
    ops.Suppress: _suppress,
    ops.TopIndices: _top_indices,
}


def write_row(sweep: Sweep) -> None:
    op = sweep.kernel.anchor.op
    _WRITERS[type(op)](sweep, op)
