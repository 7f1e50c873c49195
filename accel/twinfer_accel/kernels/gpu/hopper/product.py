"""A contraction with constant weights, on warpgroups.

One group stays on each multiprocessor and takes tile after tile. Its loader runs ahead through
them all, so the next tile's factors arrive while this one's sums are stored.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import floats, instructions
from twinfer_accel.kernels.gpu.hopper.instructions import (
    CHUNKS,
    LINE_BYTES,
    ROWS,
    STEP_BYTES,
    WARPGROUP,
)
from twinfer_accel.kernels.gpu.hopper.tiles import RingLayout
from twinfer_accel.kernels.gpu.siblings import Siblings
from twinfer_accel.kernels.gpu.sums import each_piece
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Coords, Index, ceil_div, flatten, unflatten
from twinfer_accel.kernels.scalars import FLOAT

_WARPS = WARPGROUP // ptx.WARP
_QUAD = 4
"""The lanes that share a row of sums."""
_FEW_SUMS = 64
"""Beside this many, an item has registers for all that its epilogue loads."""


def arranged(panels: Array) -> Array:
    """Weights [..., terms, columns] as they lie in the ring: [..., stages, lines, chunks, terms].

    A lane has two columns of every eight. So the columns are dealt to the lines in such a way
    that it has a whole vector of neighbours to store.
    """
    *outer, terms, width = panels.shape
    size, line = WIDEST // panels.itemsize, np.arange(width)[:, None]
    run, pair, lane, single = np.unravel_index(line, (width // (_QUAD * size), size // 2, _QUAD, 2))
    column = (run * _QUAD + lane) * size + pair * 2 + single
    chunks = panels.reshape(*outer, terms // (CHUNKS * size), CHUNKS, size, width)
    return np.asarray(np.moveaxis(chunks, -1, -3)[..., column, np.arange(CHUNKS) ^ line % 8, :])


class WarpgroupProduct:
    def __init__(self, product: Contraction, layout: RingLayout) -> None:
        self._product, self._code, self._layout = product, product.kernel.code, layout
        self._tile, self._stages, self._chunk = layout.tile, layout.stages, layout.problem.chunk
        self._groups = min(layout.tiles * layout.tile.splits, product.kernel.target.units)
        items = layout.tile.warpgroups * WARPGROUP
        self._group, self._thread = self._code.work_group(self._groups, items)

    def write(self) -> None:
        code, tile, layout = self._code, self._tile, self._layout
        code.helper(instructions.RING)
        team_warps = tile.down * _WARPS
        code.line(instructions.opening(layout.buffers, layout.buffer_bytes, tile.teams, team_warps))
        code.ring_bytes = instructions.ring_bytes(layout.buffers, layout.buffer_bytes)
        code.registers = layout.fewest_registers
        fewer, more = layout.registers()
        with code.block(f"if ({self._thread} < {WARPGROUP})"):
            if fewer < more:
                code.line(f"SHED_REGISTERS({fewer});")
            self._load(code.index("loader", self._thread, WARPGROUP))
        with code.block("OTHERWISE"):
            if fewer < more:
                code.line(f"TAKE_REGISTERS({more});")
            others = (tile.warpgroups - 1) * WARPGROUP
            self._multiply(code.index("worker", self._thread - WARPGROUP, others))
        code.line("CLOSE_RING(ring);")

    @contextmanager
    def _each_tile(self, team: Index, teams: int) -> Iterator[tuple[Index, Coords]]:
        """A team's turns, each with the batch, band, panel and split of its tile."""
        code, grid = self._code, (*self._layout.grid, self._tile.splits)
        tiles = math.prod(grid)
        turns = ceil_div(tiles, self._groups)
        with code.loop("round", ceil_div(turns, teams), unroll=1) as own:
            turn = own * teams + team
            number = turn * self._groups + self._group
            with code.when(number.within(0, tiles)):
                place = unflatten(code.index("tile", number, tiles), grid)
                yield turn, tuple(code.index("at", *pair) for pair in zip(place, grid))

    def _packed(self) -> Array:
        layout = self._layout
        panels = self._product.panels(
            self._tile.width, self._tile.splits * self._stages * layout.depth
        )
        if layout.has_floats:
            return np.concatenate(floats.parts(arranged(panels))[: layout.parts], axis=-3)
        return arranged(panels.astype(self._product.kernel.narrow))

    def _load(self, thread: Index) -> None:
        code, product, layout = self._code, self._product, self._layout
        table = product.kernel.table("panels", self._packed)
        with (
            self._each_tile(Index(), 1) as (_, (batch, band, panel, split)),
            code.loop("stage", self._stages, unroll=1) as own,
        ):
            stage, stages = split * self._stages + own, self._tile.splits * self._stages
            code.line("const Place buffer = await_empty(&ring);")
            with code.when(thread.within(0, 1)):
                block = (product.matrix(batch) * layout.grid[2] + panel) * stages + stage
                source = table + block * (layout.right_bytes // table.dtype.itemsize)
                copy = f"buffer + {layout.left_bytes}, {source}, {layout.right_bytes}"
                code.line(f"copy_block(&ring, {copy});")
            if layout.problem.copies_async:
                self._copy_rows("copy_chunk", self._chunk, thread, batch, band, stage * CHUNKS)
            else:
                with code.loop("piece", self._chunk, unroll=self._chunk) as piece:
                    first = (stage * self._chunk + piece) * CHUNKS
                    self._copy_rows("copy_float", 1, thread, batch, band, first)
            code.line("mark_full(&ring);")
            code.line("advance(&ring);")
        code.line("AWAIT_COPIES();")

    def _copy_rows(
        self, function: str, size: int, thread: Index, batch: Index, band: Index, first: Index
    ) -> None:
        """Copy eight pieces of `size` terms, from piece `first` on.

        An item copies one piece of every sixteenth row.
        """
        code, product, tile = self._code, self._product, self._tile
        (line, own), apart = divmod(thread, CHUNKS), WARPGROUP // CHUNKS
        term = (first + own) * size
        *tap, k = unflatten(code.index("term", term, product.terms), (*product.taps, product.depth))
        guards = term.within(0, product.terms) + product.uses_tap(batch, tuple(tap))
        chunk, within = divmod(term % self._layout.depth * (WIDEST // self._chunk), WIDEST)
        place = f"buffer + {line * LINE_BYTES + within} + (({chunk}) ^ ({line % 8})) * {WIDEST}"
        with code.loop("i", tile.height // apart, unroll=tile.height) as i:
            row = self._row(band * tile.height + i * apart + line)
            coords, inside = product.left(batch, row, tuple(tap), k)
            wanted = " & ".join(f"({test})" for test in (*guards, *inside)) or "true"
            to = f"{place} + {i * apart * LINE_BYTES}"
            code.line(f"{function}({to}, {product.left_address(coords)}, {wanted});")

    def _multiply(self, thread: Index) -> None:
        code, tile = self._code, self._tile
        count = tile.teams * tile.down
        warpgroup = code.index("warpgroup", f"in_all_lanes({thread // WARPGROUP})", count)
        team, down = unflatten(warpgroup, (tile.teams, tile.down))
        warp, line, lane = unflatten(thread % WARPGROUP, (_WARPS, 8, _QUAD))
        lane = code.index("lane", lane, _QUAD)
        with self._each_tile(team, tile.teams) as (turn, (batch, band, panel, split)):
            code.line(f"float sums[{tile.sums}];")
            self._for_each_sum("{} = 0.0f;")
            if self._layout.has_floats:
                self._add_floats(turn, down)
            else:
                self._add_halves(turn, down)
            self._for_each_sum("PIN(&ring, {});")
            first_row = band * tile.height + down * tile.rows + warp * FRAGMENT + line
            with self._once_whole(flatten((batch, band, panel), self._layout.grid), split, thread):
                self._store(batch, first_row, panel, lane)

    @contextmanager
    def _once_whole(self, number: Index, split: Index, thread: Index) -> Iterator[None]:
        """Each item publishes its sums. The last of those with the same results adds them all."""
        code, tile = self._code, self._tile
        if tile.splits == 1:
            yield
            return
        code.helper(ptx.DEFINITIONS[ptx.FENCE])
        shape = (self._layout.tiles, tile.splits, tile.sums // LANES, tile.down * WARPGROUP)
        partial = f"(__global uint4 *){code.workspace(FLOAT, math.prod(shape) * LANES).pointer}"
        arrivals = f"{code.scratch(shape[0] * shape[-1])} + ({number * shape[-1] + thread})"
        with code.loop("v", shape[2], unroll=shape[2]) as v:
            own = ", ".join(f"sums[{v * LANES + i}]" for i in range(LANES))
            place = flatten((number, split, v, thread), shape)
            code.line(f"({partial})[{place}] = as_uint4((float4)({own}));")
        code.line("DEVICE_FENCE();")
        with code.when([f"atomic_inc({arrivals}) == {tile.splits - 1}"]):
            code.line("DEVICE_FENCE();")
            code.line(f"*({arrivals}) = 0;")
            self._for_each_sum("{} = 0.0f;")
            with code.loop("split", tile.splits, unroll=1) as other:
                vectors = map(Index.of, range(shape[2]))
                places = (flatten((number, other, v, thread), shape) for v in vectors)
                loads = (f"as_float4(load_published({partial} + ({place})))" for place in places)
                for start, part in enumerate([code.let(FLOAT, LANES, load) for load in loads]):
                    for i in range(LANES):
                        code.line(f"sums[{start * LANES + i}] += {part}.s{i};")
            yield

    def _for_each_sum(self, statement: str) -> None:
        with self._code.loop("i", self._tile.sums, unroll=self._tile.sums) as i:
            self._code.line(statement.format(f"sums[{i}]"))

    @contextmanager
    def _each_stage(self, turn: Index) -> Iterator[Index]:
        """The stages of a tile, each once `buffer` holds it."""
        code = self._code
        if self._tile.teams > 1:
            code.line(f"seek(&ring, {turn * self._stages});")
            code.line(f"await_turn(&ring, {turn});")
        with code.block(), code.loop("stage", self._stages, unroll=1) as stage:
            code.line("const Place buffer = await_full(&ring);")
            yield stage
        if self._tile.teams > 1:
            code.line(f"pass_turn(&ring, {turn});")

    def _factors(self, down: Index, strip: int) -> str:
        left = (down * self._tile.rows + strip * ROWS) * LINE_BYTES
        return f"buffer + {left}, buffer + {self._layout.left_bytes}"

    def _add_halves(self, turn: Index, down: Index) -> None:
        """A stage's products start before those of the one before are waited for."""
        code, tile = self._code, self._tile
        code.helper(instructions.multiplier(tile.width))
        with self._each_stage(turn) as stage:
            code.line("SHOW_CHUNKS();")
            code.line("START_PRODUCTS(&ring);")
            for start in range(0, LINE_BYTES, STEP_BYTES):
                for strip in range(tile.rows // ROWS):
                    sums = f"sums + {strip * tile.width // 2}"
                    factors = self._factors(down, strip)
                    code.line(f"multiply_{tile.width}(&ring, {sums}, {factors}, {start});")
            code.line("END_PRODUCTS(&ring);")
            if self._stages > 1:
                code.line("AWAIT_ALL_PRODUCTS_BUT(&ring, 1);")
                with code.when([f"{stage} > 0"]):
                    code.line("mark_empty(&ring);")
            code.line("advance(&ring);")
        code.line("AWAIT_ALL_PRODUCTS_BUT(&ring, 0);")
        code.line("mark_empty(&ring);")

    def _add_floats(self, turn: Index, down: Index) -> None:
        """While one warpgroup adds a stage to its sums, the others keep the tensor cores busy."""
        code, tile, count = self._code, self._tile, self._tile.width // 2
        parts = self._layout.parts
        for definition in floats.definitions(tile.width, parts):
            code.helper(definition)
        with self._each_stage(turn):
            code.line(f"float own[{count}];")
            for strip in range(strips := tile.rows // ROWS):
                factors = self._factors(down, strip)
                code.line(f"{floats.name(tile.width, parts)}(&ring, own, {factors});")
                if strip == strips - 1:
                    code.line("advance(&ring);")
                    code.line("mark_empty(&ring);")
                with code.loop("i", count, unroll=count) as i:
                    code.line(f"sums[{i + strip * count}] += own[{i}];")

    def _store(self, batch: Index, first_row: Index, panel: Index, lane: Index) -> None:
        """A test between two stores would keep the loads of the second from starting early.

        So the panels that a sibling fills have a branch of their own, with no test of columns.
        """
        code, product, width = self._code, self._product, self._tile.width
        for member, start in product.parts() if isinstance(product, Siblings) else [(product, 0)]:
            end = start + member.columns
            edges = {start // width, ceil_div(start, width), end // width, ceil_div(end, width)}
            for first, stop in itertools.pairwise(sorted(edges)):
                with code.when(panel.within(first, stop)), code.block():
                    own = code.index("panel", panel - first, stop - first) + first
                    self._finish(member, batch, first_row, own * width + lane * self._chunk - start)

    def _finish(self, member: Contraction, batch: Index, first_row: Index, column: Index) -> None:
        """The lanes of a row store a run of columns together, a vector each."""
        code, tile, size = self._code, self._tile, self._chunk
        is_short = self._layout.tiles <= self._groups and tile.sums <= _FEW_SUMS
        with code.stores_last():
            for run in range(tile.width // (_QUAD * size)):
                start = column + run * _QUAD * size
                if start.high + size <= 0 or start.low >= member.columns:
                    continue
                for line in code.unrolled("line", 2 * tile.rows // ROWS, in_source=is_short):
                    strip, lower = divmod(line, 2)
                    row = self._row(first_row + strip * ROWS + lower * 8)
                    first = strip * (tile.width // 2) + run * 2 * size + lower * 2
                    sums = ", ".join(f"sums[{first + i // 2 * 4 + i % 2}]" for i in range(size))
                    total = code.let(FLOAT, size, f"(float{size})({sums})")
                    for at, narrow, part in each_piece(member, start, total, size):
                        member.finish(batch, row, at, narrow, part)

    def _row(self, row: Index) -> Index:
        """A row past the last repeats it, and so stores the same bits in the same place."""
        last = self._product.rows - 1
        return self._code.index("row", f"min({row}, {last})" if row.high > last else row, last + 1)
