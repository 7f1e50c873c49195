"""A contraction of halves with constant weights, on warpgroups.

One group stays on each multiprocessor and takes tile after tile. Its loader runs ahead through
them all, so the next tile's factors arrive while this one's sums are stored.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import instructions
from twinfer_accel.kernels.gpu.hopper.instructions import DEPTH, LINE_BYTES, ROWS, WARPGROUP
from twinfer_accel.kernels.gpu.hopper.tiles import RUN, WarpgroupTile
from twinfer_accel.kernels.gpu.siblings import Siblings
from twinfer_accel.kernels.gpu.sums import each_piece
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, Problem
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Coords, Index, ceil_div, unflatten
from twinfer_accel.kernels.scalars import FLOAT, HALF

_CHUNK = WIDEST // HALF.itemsize
"""Halves that are copied or stored at once."""
_CHUNKS = DEPTH // _CHUNK
"""In a line."""
_WARPS = WARPGROUP // ptx.WARP


def arranged(panels: Array) -> Array:
    """Weights [..., terms, columns] as they lie in the ring: [..., stages, lines, chunks, 8].

    A lane has two columns of every eight. So the columns are dealt to the lines in such a way
    that its four pairs in a run are neighbours, which it can store as one vector.
    """
    *outer, terms, width = panels.shape
    line = np.arange(width)[:, None]
    run, pair, lane, single = np.unravel_index(line, (width // RUN, 4, 4, 2))
    column = run * RUN + lane * _CHUNK + pair * 2 + single
    chunks = panels.astype(HALF).reshape(*outer, terms // DEPTH, _CHUNKS, _CHUNK, width)
    return np.asarray(np.moveaxis(chunks, -1, -3)[..., column, np.arange(_CHUNKS) ^ line % 8, :])


class WarpgroupProduct:
    def __init__(self, product: Contraction, problem: Problem, tile: WarpgroupTile) -> None:
        self._product, self._code, self._tile = product, product.kernel.code, tile
        self._grid = tile.grid(problem)
        self._tiles, self._stages = math.prod(self._grid), ceil_div(product.terms, DEPTH)
        self._groups = min(self._tiles, product.kernel.target.units)
        self._group, self._thread = self._code.work_group(self._groups, tile.warpgroups * WARPGROUP)

    def write(self) -> None:
        code, tile = self._code, self._tile
        code.helper(instructions.RING)
        code.helper(instructions.multiplier(tile.width))
        team_warps = tile.down * _WARPS
        code.line(instructions.opening(tile.buffers, tile.buffer_bytes, tile.teams, team_warps))
        fewer, more = tile.registers()
        with code.block(f"if ({self._thread} < {WARPGROUP})"):
            if fewer < more:
                code.line(f"SHED_REGISTERS({fewer});")
            self._load(code.index("loader", self._thread, WARPGROUP))
        with code.block("OTHERWISE"):
            if fewer < more:
                code.line(f"TAKE_REGISTERS({more});")
            others = (tile.warpgroups - 1) * WARPGROUP
            self._multiply(code.index("worker", self._thread - WARPGROUP, others))

    @contextmanager
    def _each_tile(self, team: Index, teams: int) -> Iterator[tuple[Index, Coords]]:
        """A team's turns, each with the batch, band and panel of its tile."""
        code, turns = self._code, ceil_div(self._tiles, self._groups)
        with code.loop("round", ceil_div(turns, teams), unroll=1) as own:
            turn = own * teams + team
            number = turn * self._groups + self._group
            with code.when(number.within(0, self._tiles)):
                place = unflatten(code.index("tile", number, self._tiles), self._grid)
                yield turn, tuple(code.index("at", *pair) for pair in zip(place, self._grid))

    def _load(self, thread: Index) -> None:
        code, product, tile = self._code, self._product, self._tile
        table = product.kernel.table(
            "panels", lambda: arranged(product.panels(tile.width, self._stages * DEPTH))
        )
        with (
            self._each_tile(Index(), 1) as (turn, (batch, band, panel)),
            code.loop("stage", self._stages, unroll=1) as stage,
        ):
            step = turn * self._stages + stage
            code.line(f"const Place buffer = await_empty(&ring, {step});")
            with code.when(thread.within(0, 1)):
                block = (product.matrix(batch) * self._grid[2] + panel) * self._stages + stage
                copy = f"buffer + {tile.height * LINE_BYTES}, {table + block * tile.width * DEPTH}"
                code.line(f"copy_block(&ring, {step}, {copy}, {tile.width * LINE_BYTES});")
            self._copy_rows(thread, batch, band, stage)
            code.line(f"mark_full(&ring, {step});")
        code.line("AWAIT_COPIES();")

    def _copy_rows(self, thread: Index, batch: Index, band: Index, stage: Index) -> None:
        """An item copies one chunk of every sixteenth row. Rows past the last are zero."""
        code, product, tile = self._code, self._product, self._tile
        (line, chunk), apart = divmod(thread, _CHUNKS), WARPGROUP // _CHUNKS
        term = stage * DEPTH + chunk * _CHUNK
        *tap, k = unflatten(code.index("term", term, product.terms), (*product.taps, product.depth))
        guards = term.within(0, product.terms) + product.uses_tap(batch, tuple(tap))
        first = f"buffer + {line * LINE_BYTES} + (({chunk}) ^ ({line % 8})) * {WIDEST}"
        with code.loop("i", tile.height // apart, unroll=tile.height) as i:
            row = band * tile.height + i * apart + line
            known = code.index("row", row, product.rows)
            coords, inside = product.left(batch, known, tuple(tap), k)
            tests = [*guards, *row.within(0, product.rows), *inside]
            wanted = " & ".join(f"({test})" for test in tests) or "true"
            to = f"{first} + {i * apart * LINE_BYTES}"
            code.line(f"copy_chunk({to}, {product.left_address(coords)}, {wanted});")

    def _multiply(self, thread: Index) -> None:
        code, tile = self._code, self._tile
        shape = (tile.teams, tile.down, _WARPS, 8, 4)
        team, down, warp, line, lane = (
            code.index(stem, at, extent)
            for stem, at, extent in zip(
                ("team", "down", "warp", "line", "lane"), unflatten(thread, shape), shape
            )
        )
        with self._each_tile(team, tile.teams) as (turn, (batch, band, panel)):
            code.line(f"float sums[{tile.sums}];")
            self._for_each_sum("{} = 0.0f;")
            self._add_products(turn, down)
            self._for_each_sum("PIN(&ring, {});")
            first_row = band * tile.height + down * tile.rows + warp * FRAGMENT + line
            self._store(batch, first_row, panel, lane)

    def _for_each_sum(self, statement: str) -> None:
        with self._code.loop("i", self._tile.sums, unroll=self._tile.sums) as i:
            self._code.line(statement.format(f"sums[{i}]"))

    def _add_products(self, turn: Index, down: Index) -> None:
        """A stage's products start before those of the one before are waited for."""
        code, tile, first = self._code, self._tile, turn * self._stages
        if tile.teams > 1:
            code.line(f"await_turn(&ring, {turn});")
        with code.loop("stage", self._stages, unroll=1) as stage:
            code.line(f"const Place buffer = await_full(&ring, {first + stage});")
            code.line("START_PRODUCTS(&ring);")
            for start in range(0, LINE_BYTES, FRAGMENT * HALF.itemsize):
                for strip in range(tile.rows // ROWS):
                    left = (down * tile.rows + strip * ROWS) * LINE_BYTES + start
                    factors = f"buffer + {left}, buffer + {tile.height * LINE_BYTES + start}"
                    sums = f"sums + {strip * tile.width // 2}"
                    code.line(f"multiply_{tile.width}(&ring, {sums}, {factors});")
            code.line("END_PRODUCTS(&ring);")
            if self._stages > 1:
                code.line("AWAIT_ALL_PRODUCTS_BUT(&ring, 1);")
                with code.when([f"{stage} > 0"]):
                    code.line(f"mark_empty(&ring, {first + stage - 1});")
        if tile.teams > 1:
            code.line(f"pass_turn(&ring, {turn});")
        code.line("AWAIT_ALL_PRODUCTS_BUT(&ring, 0);")
        code.line(f"mark_empty(&ring, {first + (self._stages - 1)});")

    def _store(self, batch: Index, first_row: Index, panel: Index, lane: Index) -> None:
        """A sibling that shares no panel gets a branch of its own, with no test of columns."""
        code, product, width = self._code, self._product, self._tile.width
        for member, start in product.parts() if isinstance(product, Siblings) else [(product, 0)]:
            first, stop = start // width, ceil_div(start + member.columns, width)
            with code.when(panel.within(first, stop)):
                own = code.index("panel", panel - first, stop - first) + first
                self._finish(member, batch, first_row, own * width + lane * _CHUNK - start)

    def _finish(self, member: Contraction, batch: Index, first_row: Index, column: Index) -> None:
        code, tile = self._code, self._tile
        lines, runs = 2 * tile.rows // ROWS, tile.width // RUN
        with code.block(), code.loop("line", lines, unroll=lines) as line:
            strip, lower = divmod(line, 2)
            row = first_row + strip * ROWS + lower * 8
            with code.when(row.within(0, member.rows)), code.loop("run", runs, runs) as run:
                first = strip * (tile.width // 2) + run * (RUN // 2) + lower * 2
                sums = ", ".join(f"sums[{first + i // 2 * 4 + i % 2}]" for i in range(_CHUNK))
                total = code.let(FLOAT, _CHUNK, f"(float8)({sums})")
                known = code.index("row", row, member.rows)
                for at, narrow, part in each_piece(member, column + run * RUN, total, _CHUNK):
                    member.finish(batch, known, at, narrow, part)
