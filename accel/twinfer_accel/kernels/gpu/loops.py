"""Pointwise kernels and rows on a GPU."""

import math
from collections.abc import Callable

from twinfer.graph.types import Shape
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, Variable, ceil_div, unflatten
from twinfer_accel.kernels.pointwise import Body, Space
from twinfer_accel.kernels.rows import Combine, Rows, SerialSweep, Sweep, Term, write_row

_GROUP = 128
_SHORT_ROW = 32
"""Up to this length, one work-item takes a whole row."""


def pointwise(kernel: Fused, shape: Shape, body: Body, widest: int = 0) -> None:
    """An item takes one vector, of a width that divides the row."""
    code, space = kernel.code, Space(kernel, shape, body)
    width = math.gcd(space.inner, widest or kernel.target.lanes)
    vectors = space.inner // width
    row, vector = unflatten(code.work_item(space.outer * vectors, _GROUP), (space.outer, vectors))
    body(kernel, space.point(row, code.variable("i", vector * width, space.inner), width))


class GroupSweep(Sweep):
    """`team` work-items share a row. Neighbours in the team lie `stride` apart in the group."""

    def __init__(
        self, kernel: Fused, rows: Rows, row: Point, thread: Index, team: int, stride: int
    ) -> None:
        super().__init__(kernel, rows, row)
        self._thread, self._team, self._stride = thread, team, stride
        self._member = kernel.code.index("member", thread // stride, team)
        self._shared = kernel.code.local_array(self.math.dtype, team * stride)

    def each(self, visit: Callable[[Point], None]) -> None:
        code, length = self.kernel.code, self.rows.length
        at = code.name("at")
        with code.block(f"for (int {at} = {self._member}; {at} < {length}; {at} += {self._team})"):
            visit(self.rows.element(self.row, Index.of(Variable(at, length))))

    def fold(self, identity: float, combine: Combine, term: Term) -> str:
        m, code, thread = self.math, self.kernel.code, self._thread
        total, own = m.let(m.number(identity)), f"{self._shared}[{thread}]"
        self.each(lambda point: code.line(f"{total} = {combine(m, total, term(point))};"))
        code.line(f"{own} = {total};")
        code.barrier()
        half = self._team // 2
        while half:
            with code.when([f"{self._member} < {half}"]):
                other = f"{self._shared}[{thread + half * self._stride}]"
                code.line(f"{own} = {combine(m, own, other)};")
            code.barrier()
            half //= 2
        result = m.let(f"{self._shared}[{thread % self._stride}]")
        code.barrier()
        return result

    def once(self) -> list[str]:
        return [f"{self._member} == 0"]


def rows(kernel: Fused) -> None:
    """A long row is shared by a team. If rows are strided, neighbours take neighbouring rows."""
    space, code = Rows(kernel), kernel.code
    if space.is_sequential or space.length <= _SHORT_ROW:
        widest = 1 if space.is_sequential else 0
        pointwise(kernel, space.kept, lambda k, row: write_row(SerialSweep(k, space, row)), widest)
        return
    count = math.prod(space.kept)
    size = 1 << min(2 * _GROUP, kernel.target.max_group).bit_length() - 1
    stride = 1 if space.is_innermost else math.gcd(count, 16, size)
    team = min(size // stride, 1 << (ceil_div(space.length, 2) - 1).bit_length())
    group, thread = code.work_group(count // stride, team * stride)
    row = Point(unflatten(code.index("row", group * stride + thread % stride, count), space.kept))
    write_row(GroupSweep(kernel, space, row, thread, team, stride))
