"""Pointwise kernels on a GPU."""

import math
from collections.abc import Sequence

from twinfer.graph.types import Shape
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, ceil_div, unflatten
from twinfer_accel.kernels.pointwise import Body, Space

_GROUP = 128


class _Loop:
    """An item takes one vector, of a width that divides the row."""

    def __init__(self, kernel: Fused, shape: Shape, body: Body, widest: int = 0) -> None:
        self._kernel, self._body, self._space = kernel, body, Space(kernel, shape, body)
        self._width = math.gcd(self._space.inner, widest or kernel.target.lanes)
        self.items = math.prod(shape) // self._width

    def write(self, item: Index) -> None:
        space, width = self._space, self._width
        row, vector = unflatten(item, (space.outer, space.inner // width))
        lane = self._kernel.code.variable("i", vector * width, space.inner)
        self._body(self._kernel, space.point(row, lane, width))


def pointwise(kernel: Fused, shape: Shape, body: Body, widest: int = 0) -> None:
    loop = _Loop(kernel, shape, body, widest)
    loop.write(kernel.code.work_item(loop.items, _GROUP))


def side_by_side(kernel: Fused, parts: Sequence[tuple[Shape, Body]]) -> None:
    """Several loops in one launch, each with groups of its own."""
    code, size, start = kernel.code, min(_GROUP, kernel.target.max_group), 0
    loops = [_Loop(kernel, shape, body) for shape, body in parts]
    spans = [ceil_div(loop.items, size) * size for loop in loops]
    item, code.may_alias = code.work_item(sum(spans), size), False
    for loop, span in zip(loops, spans):
        with code.when(item.within(start, start + loop.items)):
            loop.write(code.index("own", item - start, loop.items))
        start += span
