"""The index of the largest or smallest element of each contiguous row, a vector at a time."""

from collections.abc import Callable

import numpy as np

from twinfer.graph import ops
from twinfer_accel.kernels.code import splat
from twinfer_accel.kernels.cpu import loops
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, ceil_div, vector_pieces
from twinfer_accel.kernels.rows import Rows, across_lanes
from twinfer_accel.kernels.scalars import FLOAT, INT, LONG, c_type, highest, lowest


def applies(kernel: Fused) -> bool:
    op = kernel.anchor.op
    if not isinstance(op, ops.TopIndices) or op.count != 1:
        return False
    rows, dtype = Rows(kernel), kernel.dtype(kernel.anchor.sources[0])
    return rows.is_innermost and rows.length >= 4 and (dtype == FLOAT or np.can_cast(dtype, INT))


def write(kernel: Fused) -> None:
    rows = Rows(kernel)
    loops.pointwise(kernel, rows.kept, lambda k, row: _write_row(k, rows, row), 1, rows.length)


def _write_row(kernel: Fused, rows: Rows, row: Point) -> None:
    """One pass finds the best rank, and another the first place that has it."""
    code, width = kernel.code, vector_pieces(rows.length, kernel.target.lanes)[0][1]
    m, last = Math(code, INT, width), rows.length - width

    def largest(term: Callable[[str, str], str]) -> str:
        """Of `term(rank, place)` over the row. The last vector moves back to fit."""
        total = m.let(m.number(lowest(INT)))
        with code.loop("vector", ceil_div(rows.length, width), unroll=4) as vector:
            start = vector * width
            at = code.variable("at", f"{start} < {last} ? {start} : {last}", rows.length)
            rank = _rank(kernel, m, rows.element(Point(row.coords, at, width), Index.of(at)))
            places = m.let(f"{at} + {splat(', '.join(map(str, range(width))), INT, width)}")
            code.line(f"{total} = {m.extreme(total, '>', m.let(term(rank, places)))};")
        return across_lanes(m, lambda half, a, b: half.extreme(a, ">", b), total)

    best = largest(lambda rank, place: rank)
    negated = largest(lambda rank, place: f"{rank} == {best} ? -{place} : {m.number(lowest(INT))}")
    kernel.finish(row, code.let(LONG, 1, f"-{negated}"))


def _rank(kernel: Fused, m: Math, point: Point) -> str:
    """An int that is larger for a better element. NaN is above all numbers, and −0 equals 0."""
    op, (x,) = kernel.anchor.op, kernel.anchor.sources
    assert isinstance(op, ops.TopIndices)
    value = kernel.value(x, point)
    if kernel.dtype(x) == FLOAT:
        bits = m.let(f"as_{c_type(INT, m.width)}({value})")
        size = m.let(f"{bits} & {highest(INT)}")
        signed = m.let(f"{bits} < 0 ? -{size} : {size}")
        rank = m.let(f"{value} != {value} ? {m.number(highest(INT))} : {signed}")
    else:
        rank = m.let(m.code.convert(value, kernel.dtype(x), INT, m.width))
    return rank if op.largest else m.let(f"~{rank}")
