"""Winograd's convolution on a CPU: an item takes a block of patches through all three stages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.graph.types import Array, DType, Shape
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.cpu.loops import between, fitted, run_of
from twinfer_accel.kernels.cpu.tiles import (
    Sums,
    Tile,
    along_depth,
    choose_tile,
    on_stack,
    pointer,
    prefetch,
)
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import (
    Coords,
    Index,
    Point,
    ceil_div,
    unflatten,
    vector_pieces,
)
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.kernels.target import Target
from twinfer_accel.kernels.winograd import (
    INPUT,
    OUTPUT,
    WORTHWHILE,
    Matrix,
    Patches,
    combined,
    suitable_weights,
    transformed,
)

_SKEW = 16
"""Floats between planes, so that they do not all fall in one set of the cache."""
_MEMORY_BYTES, _SHARED_CACHE_BYTES = 8, 24
"""What the cores together get from memory in a cycle, and what one gets from the last cache."""
_INWARD_CYCLES, _OUTWARD_CYCLES = 5, 4
"""To transform one vector of a patch's inputs, and one of its sums."""
_SPILL_COST = 0.25
"""How much slower an item gets for each cache's worth that it stages beyond half of one."""
_IMBALANCE = 0.25
"""The part of an item by which the last core is taken to finish late."""


@dataclass(frozen=True)
class Schedule:
    """An item takes `patches` patches through one of `groups` runs of the panels."""

    size: int
    """m, the side of a patch's outputs."""
    tile: Tile
    patches: int
    groups: int


def schedule(conv: KernelComponent, context: WorkloadContext, target: Target) -> Schedule | None:
    """None unless Winograd's way is clearly the faster."""
    if (weights := suitable_weights(conv, context)) is None:
        return None
    shape = context.infos[conv.destinations[0]].shape
    best = fastest(shape, weights.shape[1], target, tuple(INPUT))
    return best if best and np.isfinite(weights).all() else None


@lru_cache(maxsize=256)
def fastest(
    shape: Shape, depth: int, target: Target, sizes: Shape, slowness: float = 1
) -> Schedule | None:
    """Of those with one of `sizes`. A word of `depth` takes `slowness` times as long as a float."""
    images, height, width, columns = shape
    pixels = images * height * width
    lanes, units, cache = target.lanes, target.units, target.cache_bytes

    def candidates(size: int) -> Iterator[tuple[float, Schedule]]:
        places, count = (size + 2) ** 2, images * ceil_div(height, size) * ceil_div(width, size)
        weight_bytes = 4 * places * depth * columns
        for wanted in {*range(4, 65), count}:
            tile = choose_tile(wanted, columns, target)
            patches, panels = (
                ceil_div(wanted, tile.rows) * tile.rows,
                ceil_div(columns, tile.columns),
            )
            staged = 4 * places * (patches * (depth + tile.columns) + 2 * _SKEW)
            if staged > target.local_bytes or wanted > count:
                continue
            spilling = 1 + _SPILL_COST * max(staged / cache - 0.5, 0)
            for groups in {1, min(units, panels)}:
                share = ceil_div(panels, groups) / panels
                products = slowness * places * depth * tile.cycles(patches, columns)
                fetching = weight_bytes / _SHARED_CACHE_BYTES * min(2 * weight_bytes / cache, 1)
                outward = _OUTWARD_CYCLES * places * patches * columns / math.gcd(columns, lanes)
                inward = _INWARD_CYCLES * places * patches * ceil_div(depth, lanes)
                item = (inward + share * (products + fetching + outward)) * spilling
                turns = ceil_div(ceil_div(count, patches) * groups, units)
                cycles = (turns + _IMBALANCE) * item + weight_bytes / _MEMORY_BYTES
                yield cycles, Schedule(size, tile, patches, groups)

    plain = 9 * depth * choose_tile(pixels, columns, target).cycles(pixels, columns) / units
    plain = slowness * plain + 4 * 9 * depth * columns / _MEMORY_BYTES
    found = [candidate for size in sizes for candidate in candidates(size)]
    cycles, best = min(found, key=lambda candidate: candidate[0], default=(math.inf, None))
    return best if cycles < WORTHWHILE * plain else None


class Writer(Patches):
    dtype: DType = FLOAT
    terms_of_word = 1

    def __init__(self, kernel: Fused, plan: Schedule) -> None:
        super().__init__(kernel, plan.size)
        self.plan, self.tile = plan, plan.tile
        self.panels = ceil_div(self.columns, self.tile.columns)
        self.words = self.depth // self.terms_of_word
        self.input_plane = plan.patches * self.words + _SKEW
        self.sum_plane = plan.patches * self.tile.columns + _SKEW

    def write(self) -> None:
        code, plan, places = self.code, self.plan, self.side**2
        shape = (plan.groups, ceil_div(self.count, plan.patches))
        group, block = unflatten(code.work_item(math.prod(shape)), shape)
        inputs = on_stack(code, "inputs", self.dtype, places * self.input_plane)
        sums = on_stack(code, "sums", self.dtype, places * self.sum_plane)
        with code.loop("patch", plan.patches, unroll=1) as patch:
            self._transform_input(self._corner(block, patch), inputs + patch * self.words)
        first, stop = run_of(code, group, plan.groups, self.panels)
        with between(code, "panel", first, stop, self.panels) as panel:
            self._multiply(inputs, panel, sums)
            with (
                code.loop("patch", plan.patches, unroll=1) as patch,
                code.when((block * plan.patches + patch).within(0, self.count)),
            ):
                self._finish(self._corner(block, patch), panel, sums + patch * self.tile.columns)

    def _corner(self, block: Index, patch: Index) -> Coords:
        """Those that fill up the last block repeat the last patch."""
        wanted = block * self.plan.patches + patch
        return self.corner(self.code.index("number", fitted(wanted, self.count - 1), self.count))

    def _transform(
        self,
        m: Math,
        matrix: Matrix,
        read: Callable[[int, Index], str],
        write: Callable[[Index, int, str], None],
    ) -> None:
        """`matrix` times a patch times its transpose."""
        code, side = self.code, self.side
        half = on_stack(code, "halfway", m.dtype, len(matrix) * side * m.width)
        with code.loop("j", side, unroll=1) as j:
            column = [read(i, j) for i in range(side)]
            for i, row in enumerate(matrix):
                access.store(
                    code, half + (j + i * side) * m.width, m.width, combined(m, row, column)
                )
        with code.loop("i", len(matrix), unroll=1) as line:
            places = (half + (line * side + n) * m.width for n in range(side))
            values = [m.let(access.load(code, place, m.width)) for place in places]
            for n, row in enumerate(matrix):
                write(line, n, combined(m, row, values))

    def _transform_input(self, corner: Coords, start: Address) -> None:
        code, lanes = self.code, vector_pieces(self.depth, self.kernel.target.lanes)[0][1]
        with code.loop("vector", ceil_div(self.depth, lanes), unroll=1) as vector:
            channel = code.variable("c", fitted(vector * lanes, self.depth - lanes), self.depth)
            point, first = Point((Index.of(channel),), channel, lanes), start + Index.of(channel)
            self._transform(
                Math(code, FLOAT, lanes),
                INPUT[self.size],
                lambda i, j: self.input(corner, (Index.of(i), j), point),
                lambda i, j, v: access.store(
                    code, first + (i * self.side + j) * self.input_plane, lanes, v
                ),
            )

    def _packed(self) -> Array:
        """U as [places, strips, words, lanes], which is the same for every tile."""
        lanes = self.tile.lanes
        strips = ceil_div(self.columns, lanes)
        packed = np.zeros((self.side**2, strips, self.words, lanes), self.dtype)
        for strip, start in enumerate(range(0, self.columns, lanes)):
            filters = self.weights[start : start + lanes]
            packed[:, strip, :, : len(filters)] = self._transformed(filters)
        return packed

    def _transformed(self, filters: Array) -> Array:
        return transformed(filters, self.size)

    def _dot(self) -> str | None:
        """What multiplies words, if they hold several terms."""
        return None

    def _multiply(self, inputs: Address, panel: Index, sums: Address) -> None:
        code, tile, places = self.code, self.tile, self.side**2
        table, turns = self.kernel.table("winograd", self._packed), self.plan.patches // tile.rows
        size, step = self.words * tile.columns, ceil_div(tile.columns, turns)
        plane = self.words * ceil_div(self.columns, tile.lanes) * tile.lanes
        for columns, conditions in tile.panel_kinds(panel, self.columns):
            with (
                code.when(conditions),
                code.loop("place", places, unroll=1) as place,
                code.loop("turn", turns, unroll=1) as turn,
            ):
                right = pointer(code, "b", table + place * plane + panel * size)
                row = turn * tile.rows
                left = pointer(code, "a", inputs + place * self.input_plane + row * self.words)
                ahead = pointer(code, "ahead", right + plane + turn * (self.words * step))
                held = self._product(left, right, ahead, step, columns)
                held.store(sums + place * self.sum_plane + row * tile.columns, tile.columns)

    def _product(
        self, left: Address, right: Address, ahead: Address, step: int, columns: int
    ) -> Sums:
        code, tile = self.code, self.tile
        vectors = vector_pieces(ceil_div(columns, tile.lanes) * tile.lanes, tile.lanes)
        held = Sums(code, self.dtype, tile.rows, vectors)
        with along_depth(code, self.words) as k:
            prefetch(code, ahead + k * step)
            held.add(
                lambda r: code.let(self.dtype, 1, access.load(code, left + k + r * self.words, 1)),
                lambda at, n: code.let(
                    self.dtype, n, access.load(code, right + k * tile.lanes + at * self.words, n)
                ),
                self._dot(),
            )
        return held

    def _finish(self, corner: Coords, panel: Index, sums: Address) -> None:
        code, size = self.code, self.size
        m = Math(code, self.dtype, math.gcd(self.columns, self.tile.lanes))
        with code.loop("vector", self.tile.columns // m.width, unroll=1) as vector:
            column = panel * self.tile.columns + vector * m.width
            with code.when(column.within(0, self.columns)):
                lane = code.variable("column", column, self.columns)
                results = on_stack(code, "results", self.dtype, size * size * m.width)
                self._transform_sums(m, corner, Index.of(lane), sums + vector * m.width, results)
                with code.loop("i", size, unroll=1) as i, code.loop("j", size, unroll=1) as j:
                    total = access.load(code, results + (i * size + j) * m.width, m.width)
                    self.finish(m, corner, (i, j), lane, total)

    def _reader(self, m: Math, sums: Address) -> Callable[[int, Index], str]:
        plane, side = self.sum_plane, self.side
        return lambda i, j: m.let(access.load(self.code, sums + (j + i * side) * plane, m.width))

    def _transform_sums(
        self, m: Math, corner: Coords, column: Index, sums: Address, results: Address
    ) -> None:
        code, probe = self.code, m.let(m.number(0))

        def write(i: Index, j: int, value: str) -> None:
            access.store(code, results + (i * self.size + j) * m.width, m.width, value)
            code.line(f"{probe} += {value};")

        self._transform(m, OUTPUT[self.size], self._reader(m, sums), write)
        with code.when([f"__builtin_expect({self.any_not_finite(probe, m.width)}, 0)"]):
            self._sum_plainly(m, corner, column, results)

    def _sum_plainly(self, m: Math, corner: Coords, column: Index, results: Address) -> None:
        with self.code.loop("output", self.size**2, unroll=1) as output:
            total = self.plain_sum(m, corner, unflatten(output, (self.size, self.size)), column)
            access.store(self.code, results + output * m.width, m.width, total)
