"""3×3 convolution by Winograd's F(m×m, 3×3), which takes (m + 2)² products for m² outputs.

Each patch d of the input becomes V = BᵀdB, and each filter g becomes U = GgGᵀ. The sums M of UV
over the channels are one matrix product for each place in a patch, and the outputs are AᵀMA.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from twinfer.fusion.components import KernelComponent
from twinfer.fusion.context import WorkloadContext
from twinfer.graph import ops
from twinfer.graph.types import Array, DataLayout, Shape
from twinfer_accel.kernels.code import Address, splat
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
    flatten,
    unflatten,
    vector_pieces,
)
from twinfer_accel.kernels.scalars import FLOAT, in_registers, swizzle
from twinfer_accel.kernels.target import Target
from twinfer_accel.kernels.windows import inside, under_tap, with_bias

_Matrix = Sequence[Sequence[float]]

_INPUT: dict[int, _Matrix] = {
    2: ((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, -1, 0, 1)),
    4: (
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
}
_FILTER: dict[int, _Matrix] = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
}
_OUTPUT: dict[int, _Matrix] = {
    2: ((1, 1, 1, 0), (0, 1, -1, 1)),
    4: ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
}

_FEWEST_CHANNELS = 16
_WORTHWHILE = 0.8
"""The share of the plain sum's time that is worth more memory, more code and a wider bound."""
_SKEW = 16
"""Floats between planes, so that they do not all fall in one set of the cache."""
_MEMORY_BYTES, _SHARED_CACHE_BYTES = 8, 24
"""What the cores together get from memory in a cycle, and what one gets from the last cache."""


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
    op = conv.op
    if not isinstance(op, ops.Conv) or op.layout is not DataLayout.NHWC or op.groups > 1:
        return None
    window, weights = op.window, context.constants.get(conv.sources[1])
    shape = context.infos[conv.destinations[0]].shape
    if (
        (window.kernel, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1))
        or min(map(min, window.pads)) < 0
        or weights is None
        or in_registers(weights.dtype) != FLOAT
        or min(weights.shape[:2]) < _FEWEST_CHANNELS
        or len(weights) % 4
        or not all(shape)
    ):
        return None
    limits = (target.lanes, target.registers, target.units, target.cache_bytes, target.local_bytes)
    best = _fastest(shape, weights.shape[1], *limits)
    return best if best and np.isfinite(weights).all() else None


@lru_cache(maxsize=256)
def _fastest(
    shape: Shape, depth: int, lanes: int, registers: int, units: int, cache: int, stack: int
) -> Schedule | None:
    images, height, width, columns = shape
    pixels, target = images * height * width, Target(True, lanes, units, 1, 0, registers=registers)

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
            if staged > stack or wanted > count:
                continue
            spilling = 1 + 0.25 * max(staged / cache - 0.5, 0)
            for groups in {1, min(units, panels)}:
                share = ceil_div(panels, groups) / panels
                products = places * depth * tile.cycles(patches, columns)
                fetching = weight_bytes / _SHARED_CACHE_BYTES * min(2 * weight_bytes / cache, 1)
                outward = 4 * places * patches * columns / math.gcd(columns, lanes)
                inward = 5 * places * patches * ceil_div(depth, lanes)
                item = (inward + share * (products + fetching + outward)) * spilling
                turns = ceil_div(ceil_div(count, patches) * groups, units)
                cycles = (turns + 0.25) * item + weight_bytes / _MEMORY_BYTES
                yield cycles, Schedule(size, tile, patches, groups)

    plain = 9 * depth * choose_tile(pixels, columns, target).cycles(pixels, columns) / units
    plain += 4 * 9 * depth * columns / _MEMORY_BYTES
    found = [candidate for size in _INPUT for candidate in candidates(size)]
    cycles, best = min(found, key=lambda candidate: candidate[0], default=(math.inf, None))
    return best if cycles < _WORTHWHILE * plain else None


def _combined(m: Math, row: Sequence[float], values: Sequence[str]) -> str:
    terms = sorted(((f, x) for f, x in zip(row, values) if f), key=lambda term: term[0] != 1)
    return m.let(" + ".join(x if f == 1 else f"{m.number(f)} * {x}" for f, x in terms))


class Writer:
    def __init__(self, kernel: Fused, plan: Schedule) -> None:
        op, weights = kernel.anchor.op, kernel.constant(kernel.anchor.sources[1])
        assert isinstance(op, ops.Conv)
        assert weights is not None
        self.kernel, self.code, self.plan, self.tile = kernel, kernel.code, plan, plan.tile
        self.x, self.window, self.weights = kernel.anchor.sources[0], op.window, weights
        images, *self.extents, self.columns = kernel.shape(kernel.anchor.destinations[0])
        self.grid = (images, *(ceil_div(extent, plan.size) for extent in self.extents))
        self.count, self.depth, self.side = math.prod(self.grid), weights.shape[1], plan.size + 2
        self.panels = ceil_div(self.columns, self.tile.columns)
        self.input_plane = plan.patches * self.depth + _SKEW
        self.sum_plane = plan.patches * self.tile.columns + _SKEW

    def write(self) -> None:
        code, plan, places = self.code, self.plan, self.side**2
        shape = (plan.groups, ceil_div(self.count, plan.patches))
        group, block = unflatten(code.work_item(math.prod(shape)), shape)
        inputs = on_stack(code, "inputs", FLOAT, places * self.input_plane)
        sums = on_stack(code, "sums", FLOAT, places * self.sum_plane)
        with code.loop("patch", plan.patches, unroll=1) as patch:
            self._transform_input(self._corner(block, patch), inputs + patch * self.depth)
        first, stop = run_of(code, group, plan.groups, self.panels)
        with between(code, "panel", first, stop, self.panels) as panel:
            self._multiply(inputs, panel, sums)
            with (
                code.loop("patch", plan.patches, unroll=1) as patch,
                code.when((block * plan.patches + patch).within(0, self.count)),
            ):
                self._finish(self._corner(block, patch), panel, sums + patch * self.tile.columns)

    def _corner(self, block: Index, patch: Index) -> Coords:
        """A patch's first output. Those that fill up the last block repeat the last patch."""
        wanted = block * self.plan.patches + patch
        number = self.code.index("number", fitted(wanted, self.count - 1), self.count)
        image, row, column = (
            self.code.index("at", at, extent)
            for at, extent in zip(unflatten(number, self.grid), self.grid)
        )
        return image, row * self.plan.size, column * self.plan.size

    def _transform(
        self,
        m: Math,
        matrix: _Matrix,
        read: Callable[[int, Index], str],
        write: Callable[[Index, int, str], None],
    ) -> None:
        """`matrix` times a patch times its transpose."""
        code, side = self.code, self.side
        half = on_stack(code, "halfway", FLOAT, len(matrix) * side * m.width)
        with code.loop("j", side, unroll=1) as j:
            column = [read(i, j) for i in range(side)]
            for i, row in enumerate(matrix):
                code.store(half + (j + i * side) * m.width, m.width, _combined(m, row, column))
        with code.loop("i", len(matrix), unroll=1) as line:
            places = (half + (line * side + n) * m.width for n in range(side))
            values = [m.let(code.load(place, m.width)) for place in places]
            for n, row in enumerate(matrix):
                write(line, n, _combined(m, row, values))

    def _input(self, corner: Coords, tap: Coords, point: Point) -> str:
        """The channels `point` under a tap, or zero in the padding."""
        kernel, m = self.kernel, Math(self.code, FLOAT, point.width)
        value, pixel = m.let(m.number(0)), under_tap(self.window, corner[1:], tap)
        with self.code.when(inside(pixel, kernel.shape(self.x)[1:3])):
            loaded = kernel.value(self.x, point.at((corner[0], *pixel, *point.coords)))
            self.code.line(f"{value} = {kernel.factor(0, loaded, m.width)};")
        return value

    def _transform_input(self, corner: Coords, start: Address) -> None:
        code, lanes = self.code, vector_pieces(self.depth, self.kernel.target.lanes)[0][1]
        with code.loop("vector", ceil_div(self.depth, lanes), unroll=1) as vector:
            channel = code.variable("c", fitted(vector * lanes, self.depth - lanes), self.depth)
            point, first = Point((Index.of(channel),), channel, lanes), start + Index.of(channel)
            self._transform(
                Math(code, FLOAT, lanes),
                _INPUT[self.plan.size],
                lambda i, j: self._input(corner, (Index.of(i), j), point),
                lambda i, j, v: code.store(
                    first + (i * self.side + j) * self.input_plane, lanes, v
                ),
            )

    def _packed(self) -> Array:
        """U as [panels, places, depth, columns], worked out in float64 and rounded once."""
        g, width = np.array(_FILTER[self.plan.size]), self.tile.columns
        packed = np.zeros((self.panels, self.side**2, self.depth, width), FLOAT)
        for panel, start in zip(packed, range(0, self.columns, width)):
            filters = self.weights[start : start + width]
            taps = filters.transpose(2, 3, 1, 0).reshape(9, -1)
            with np.errstate(over="ignore"):
                panel[..., : len(filters)] = (np.kron(g, g) @ taps).reshape(*panel.shape[:2], -1)
        return packed

    def _multiply(self, inputs: Address, panel: Index, sums: Address) -> None:
        code, tile, places = self.code, self.tile, self.side**2
        table, turns = self.kernel.table("winograd", self._packed), self.plan.patches // tile.rows
        size, step = self.depth * tile.columns, ceil_div(tile.columns, turns)
        for columns, conditions in tile.panel_kinds(panel, self.columns):
            with (
                code.when(conditions),
                code.loop("place", places, unroll=1) as place,
                code.loop("turn", turns, unroll=1) as turn,
            ):
                right = pointer(code, "b", table + (panel * places + place) * size)
                row = turn * tile.rows
                left = pointer(code, "a", inputs + place * self.input_plane + row * self.depth)
                ahead = pointer(code, "ahead", right + size + turn * (self.depth * step))
                held = self._product(left, right, ahead, step, columns)
                held.store(sums + place * self.sum_plane + row * tile.columns, tile.columns)

    def _product(
        self, left: Address, right: Address, ahead: Address, step: int, columns: int
    ) -> Sums:
        code, tile = self.code, self.tile
        vectors = vector_pieces(ceil_div(columns, tile.lanes) * tile.lanes, tile.lanes)
        held = Sums(code, FLOAT, tile.rows, vectors)
        with along_depth(code, self.depth) as k:
            prefetch(code, ahead + k * step)
            held.add(
                lambda r: code.let(FLOAT, 1, code.load(left + k + r * self.depth, 1)),
                lambda at, n: code.let(FLOAT, n, code.load(right + k * tile.columns + at, n)),
            )
        return held

    def _finish(self, corner: Coords, panel: Index, sums: Address) -> None:
        kernel, code, size = self.kernel, self.code, self.plan.size
        m = Math(code, FLOAT, math.gcd(self.columns, self.tile.lanes))
        with code.loop("vector", self.tile.columns // m.width, unroll=1) as vector:
            column = panel * self.tile.columns + vector * m.width
            with code.when(column.within(0, self.columns)):
                lane = code.variable("column", column, self.columns)
                results = on_stack(code, "results", FLOAT, size * size * m.width)
                probe, first = m.let(m.number(0)), sums + vector * m.width

                def read(i: int, j: Index) -> str:
                    return m.let(code.load(first + (j + i * self.side) * self.sum_plane, m.width))

                def write(i: Index, j: int, value: str) -> None:
                    code.store(results + (i * size + j) * m.width, m.width, value)
                    code.line(f"{probe} += {value};")

                self._transform(m, _OUTPUT[size], read, write)
                with code.when([f"__builtin_expect({self._any_not_finite(probe, m.width)}, 0)"]):
                    self._sum_plainly(m, corner, Index.of(lane), results)
                with code.loop("i", size, unroll=1) as i, code.loop("j", size, unroll=1) as j:
                    pixel = (corner[1] + i, corner[2] + j)
                    with code.when(inside(pixel, self.extents)):
                        point = Point((corner[0], *pixel, Index.of(lane)), lane, m.width)
                        total = m.let(code.load(results + (i * size + j) * m.width, m.width))
                        kernel.finish(point, with_bias(kernel, total, Index.of(lane), point, FLOAT))

    def _any_not_finite(self, value: str, width: int) -> str:
        while width > 1:
            width //= 2
            halves = f"{value}{swizzle(0, width)} + {value}{swizzle(width, width)}"
            value = self.code.let(FLOAT, width, halves)
        return f"{value} - {value} != 0.0f"

    def _sum_plainly(self, m: Math, corner: Coords, column: Index, results: Address) -> None:
        """The transforms spread an infinity or a NaN over a patch, so such a one is done again."""
        code, size = self.code, self.plan.size
        table = self.kernel.table("plain", lambda: self.weights.transpose(2, 3, 1, 0).astype(FLOAT))
        with code.loop("output", size * size, unroll=1) as output:
            total, offset = m.let(m.number(0)), unflatten(output, (size, size))
            with code.loop("term", 9 * self.depth, unroll=1) as term:
                *tap, k = unflatten(term, (3, 3, self.depth))
                x = self._input(corner, tuple(o + t for o, t in zip(offset, tap)), Point((k,)))
                at = table + flatten((term, column), (9 * self.depth, self.columns))
                code.accumulate(total, splat(x, FLOAT, m.width), code.load(at, m.width), FLOAT)
            code.store(results + output * m.width, m.width, total)
