"""A contraction on a CPU, as a BLAS would: a register tile over packed weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from twinfer.graph import ops
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, Code
from twinfer_accel.kernels.contraction import Contraction, MatrixProduct
from twinfer_accel.kernels.cpu.loops import between, fitted, run_of
from twinfer_accel.kernels.cpu.masks import any_row, fill, last_mask, wanted_rows
from twinfer_accel.kernels.cpu.panels import Panel
from twinfer_accel.kernels.cpu.tiles import (
    Sums,
    Tile,
    along_depth,
    choose_tile,
    on_stack,
    pointer,
    prefetch,
)
from twinfer_accel.kernels.index import (
    Coords,
    Index,
    Point,
    Variable,
    ceil_div,
    flatten,
    unflatten,
    vector_pieces,
)
from twinfer_accel.kernels.scalars import literal, swizzle

_ITEMS_PER_CORE = 8
_DEEP = 8
"""From this depth on, choosing a pointer for each row and tap costs next to nothing."""
_LOCATING_CYCLES = 8
"""What it costs to find a pixel from the number of its row."""
_MANY_TILES = 64
"""Over more tiles than this, the first one's wait for the weights is of no account."""
_WORTH_PACKING = 4
"""From this many tiles on, it pays to pack weights that are given at run time."""


@dataclass(frozen=True)
class Tiling:
    """Tiles laid along `lines` of `length` rows. The last of each line moves back to fit.

    It repeats a few rows, to the same bits.
    """

    tile: Tile
    lines: int
    length: int

    @property
    def count(self) -> int:
        return self.lines * ceil_div(self.length, self.tile.rows)

    def first_row(self, code: Code, number: Index) -> Index:
        height, last = self.tile.rows, self.length - self.tile.rows
        line, within = unflatten(number, (self.lines, self.count // self.lines))
        line = code.index("line", line, self.lines)
        return line * self.length + code.index("row", fitted(within * height, last), last + 1)


def _choose_tiling(product: Contraction) -> Tiling:
    """Within a line of an image, a tile's pixels lie at fixed distances."""
    kernel, op, lengths = product.kernel, product.kernel.anchor.op, [product.rows]
    if isinstance(op, ops.Filter):
        width = op.layout.unpack(kernel.shape(product.y))[2][-1]
        lengths += [width if isinstance(op, ops.Conv) else ceil_div(width, op.window.strides[-1])]

    def cycles(tiling: Tiling) -> float:
        tile = tiling.tile
        total = tiling.lines * tile.cycles(tiling.length, product.columns) * product.terms
        if tiling.length != lengths[-1] and not is_dense:
            panels = ceil_div(product.columns, tile.columns)
            total += product.rows * panels * (1 + math.prod(product.taps)) * _LOCATING_CYCLES
        return total

    is_dense = not isinstance(op, ops.Filter) or {*op.window.kernel, *op.window.strides} == {1}
    tilings = (
        Tiling(choose_tile(length, product.columns, kernel.target), product.rows // length, length)
        for length in lengths
    )
    return min(tilings, key=cycles)


def _block_depth(product: Contraction, tile: Tile) -> int:
    """The part of the depth over which a panel stays in the cache. It divides the depth."""
    size = product.terms * tile.columns * product.dtype.itemsize
    fewest = ceil_div(size, product.kernel.target.cache_bytes // 8)
    counts = (n for n in range(max(fewest, 1), 2 * fewest) if product.depth % n == 0)
    depth = product.depth // next(counts, 1)
    return depth if depth >= 4 * _DEEP else product.depth


def _share_out(product: Contraction, tiling: Tiling) -> tuple[int, Coords]:
    """The number of chunks, and this item's chunk, batch and panel."""
    code, target = product.kernel.code, product.kernel.target
    panels = ceil_div(product.columns, tiling.tile.columns)
    # A chunk's input stays in the cache while all panels pass, and its sums fit on the stack.
    row_bytes = max(product.depth, 2 * tiling.tile.columns) * product.dtype.itemsize
    cached = ceil_div(product.rows * row_bytes, min(target.cache_bytes, target.local_bytes) // 2)
    wanted = ceil_div(_ITEMS_PER_CORE * target.units, panels * product.batches)
    # Each core takes a run of the items, so they share out the weights if those are the larger.
    activations = product.rows * (product.depth + product.columns)
    by_panels = cached == 1 and product.terms * product.columns > activations
    unit = 1 if by_panels else target.units
    chunks = min(ceil_div(max(wanted, cached), unit) * unit, tiling.count)
    item = code.work_item(chunks * product.batches * panels)
    if by_panels:
        batch, panel, chunk = unflatten(item, (product.batches, panels, chunks))
        return chunks, (chunk, batch, panel)
    return chunks, unflatten(item, (chunks, product.batches, panels))


def write(product: Contraction, panel_type: type[Panel] = Panel) -> None:
    """An item takes one panel of columns through one chunk of rows, a block of depth at a time."""
    code, tiling = product.kernel.code, _choose_tiling(product)
    tile, (chunks, (chunk, batch, panel)) = tiling.tile, _share_out(product, tiling)
    first, stop = run_of(code, chunk, chunks, tiling.count)
    most, size = ceil_div(tiling.count, chunks), tile.rows * tile.columns
    depth = _block_depth(product, tile) if most > 1 else product.depth
    blocks = product.depth // depth if depth else 1
    kept = on_stack(code, "kept", product.dtype, most * size) if blocks > 1 else None
    for columns, conditions in tile.panel_kinds(panel, product.columns):
        with code.when(conditions), code.loop("block", blocks, unroll=1) as block:
            part = panel_type(product, tile, batch, panel, columns)
            part.first, part.depth = block * depth, depth
            if most >= _WORTH_PACKING:
                part.pack()
            with between(code, "tile", first, stop, tiling.count) as number:
                writer, turn = TileWriter(part, tiling.first_row(code, number)), number - first
                if 1 < most <= _MANY_TILES and (blocks > 1 or product.columns > tile.columns):
                    writer.look_ahead(turn, most)
                if kept is None:
                    writer.multiply_if_wanted()
                    writer.finish()
                    continue
                with code.when(block.within(1, blocks)):
                    writer.sums.load(kept + turn * size, tile.columns)
                writer.multiply_if_wanted()
                with code.when(block.within(0, blocks - 1)):
                    writer.sums.store(kept + turn * size, tile.columns)
                with code.block("else"):
                    writer.finish()


def depth_step(product: Contraction) -> int | None:
    """How far apart a row's left factors lie, if one distance holds for every row and tap.

    One row tells nothing: under a reshape, the next may straddle two rows of the stored tensor.
    """
    k = Variable("k", product.depth)
    coords, _ = product.left(*product.anywhere(), Index.of(k))
    address = product.kernel.scratch().address(product.x, coords)
    return address.offset.step(k) if address else None


def row_start(product: Contraction, batch: Index, row: Index, tap: Coords, k: Index) -> Address:
    """The address of a left factor. A tap that lies in the padding points at a row of zeros."""
    kernel, (coords, guards) = product.kernel, product.left(batch, row, tap, k)
    address = kernel.address(product.x, coords)
    assert address is not None
    start = pointer(kernel.code, "a", address)
    if guards:
        zeros = kernel.table(
            "zeros", lambda: np.full(product.depth, product.zero_point, start.dtype)
        )
        holds = " & ".join(f"({test})" for test in guards)
        kernel.code.line(f"{start.pointer} = {holds} ? {start.pointer} : {zeros.pointer};")
    return start


class TileWriter:
    """The sums of one tile, whose first row is `row`, over a panel."""

    def __init__(self, panel: Panel, row: Index) -> None:
        self.panel, self.product, self.tile, self.batch = (
            panel,
            panel.product,
            panel.tile,
            panel.batch,
        )
        self.kernel, self.code = panel.product.kernel, panel.product.kernel.code
        self.first, self.depth = panel.first, panel.depth
        self.rows = [row + offset for offset in range(self.tile.rows)]
        self.sums = Sums(self.code, self.product.dtype, self.tile.rows, panel.vectors)
        self.ahead: Address | None = None
        """Where prefetching starts. Each term takes it `ahead_step` elements further."""
        self.ahead_step = 0

    def look_ahead(self, turn: Index, turns: int) -> None:
        """While multiplying, fetch one of `turns` shares of the weights that come next."""
        if self.panel.constant is None:
            return
        product, tile, strip = self.product, self.tile, self.panel.strip
        # The turns go round the strips, and each takes a share of one.
        self.ahead_step = ceil_div(tile.lanes, max(turns // tile.vectors, 1))
        stop, next_panel = self.first + self.depth, tile.vectors * strip
        following = f"{stop} < {product.depth} ? {stop * tile.lanes} : {next_panel}"
        turn = self.code.index("turn", turn, turns)
        share = turn % tile.vectors * strip + turn // tile.vectors * (self.depth * self.ahead_step)
        start = self.code.index("following", following, next_panel + 1)
        self.ahead = self.panel.constant + start + share

    def finish(self) -> None:
        product, kernel, code = self.product, self.kernel, self.code
        if not (isinstance(product, MatrixProduct) and (masked := last_mask(kernel))):
            self._run_epilogue()
            return
        mask, filling = masked
        rows = [product.row_coords(self.batch, row) for row in self.rows]
        with code.when([any_row(kernel, mask, rows)]):
            self._run_epilogue()
        with code.block("else"), code.loop("r", self.tile.rows, unroll=1) as r:
            row = product.row_coords(self.batch, self.rows[0] + r)
            for start, width in vector_pieces(self.panel.columns, self.tile.lanes):
                column = self.panel.column(start)
                fill(kernel, Point((*row, Index.of(column)), column, width), filling)

    def _run_epilogue(self) -> None:
        product, code, sums = self.product, self.code, self.sums
        with code.loop("r", self.tile.rows, unroll=self.tile.rows) as r:
            for total, (start, width) in zip(sums.names, sums.vectors):
                for first, narrow in vector_pieces(min(width, self.panel.columns - start), width):
                    value = f"{total}[{r}]" + (swizzle(first, narrow) if narrow < width else "")
                    column, held = (
                        self.panel.column(start + first),
                        code.let(sums.dtype, narrow, value),
                    )
                    product.finish(self.batch, self.rows[0] + r, column, narrow, held)

    def multiply_if_wanted(self) -> None:
        """Leave the sums at zero if the epilogue discards them all."""
        places = (self.product.row_coords(self.batch, row) for row in self.rows)
        rows = [coords for coords in places if coords is not None]
        with self.code.when(wanted_rows(self.kernel, rows) if len(rows) == len(self.rows) else []):
            self._multiply()

    def _multiply(self) -> None:
        product, code = self.product, self.code
        if not product.terms:
            return
        *_, any_tap = product.anywhere()
        guards = any(product.left(self.batch, row, any_tap, Index())[1] for row in self.rows)
        step = depth_step(product)
        if guards and step == 1 and product.depth >= _DEEP:
            self.multiply_from(self._guarded_starts)
            return
        unguarded = partial(self._multiply_values, guarded=False)
        if step is not None:
            unguarded = partial(self.multiply_from, self._starts, step)
        ends = [(Index(),) * len(product.taps), tuple(Index.of(n - 1) for n in product.taps)]
        interior = [
            test
            for row in self.rows
            for tap in ends
            for test in product.left(self.batch, row, tap, Index())[1]
        ]
        if not guards:
            unguarded()
        elif not interior:
            self._multiply_values(guarded=True)
        else:
            with code.when(list(dict.fromkeys(interior))):
                unguarded()
            with code.block("else"):
                self._multiply_values(guarded=True)

    def multiply_from(self, starts: Callable[[Coords], list[Address]], step: int = 1) -> None:
        """`starts` gives each row's first factor for a tap. The others follow, `step` apart."""
        product, code = self.product, self.code
        with code.loops("tap", product.taps) as tap, code.when(product.uses_tap(self.batch, tap)):
            firsts, add = starts(tap), self._adder(tap)
            with along_depth(code, self.depth) as k:
                add(k, lambda r: self.kernel.load(firsts[r] + k * step, Point(())))

    def _guarded_starts(self, tap: Coords) -> list[Address]:
        return [row_start(self.product, self.batch, row, tap, self.first) for row in self.rows]

    def _starts(self, tap: Coords) -> list[Address]:
        """Rows at fixed distances share a pointer."""
        product, starts = self.product, []
        pointers: dict[Index, Address] = {}
        for row in self.rows:
            at = self.kernel.address(product.x, product.left(self.batch, row, tap, self.first)[0])
            assert at is not None
            varying = Index(at.offset.terms)
            if varying not in pointers:
                pointers[varying] = pointer(self.code, "a", at) + -at.offset.constant
            starts.append(pointers[varying] + at.offset.constant)
        return starts

    def _multiply_values(self, guarded: bool) -> None:
        product, kernel, code = self.product, self.kernel, self.code
        dtype = kernel.dtype(product.x)
        unroll = self.depth if self.depth < _DEEP and not guarded else 1

        def left(r: int) -> str:
            coords, guards = product.left(self.batch, self.rows[r], tap, self.first + k)
            if not guarded:
                return kernel.value(product.x, Point(coords))
            value = code.let(dtype, 1, literal(product.zero_point, dtype))
            with code.when(guards):
                code.line(f"{value} = {kernel.value(product.x, Point(coords))};")
            return value

        with code.loops("tap", product.taps) as tap, code.when(product.uses_tap(self.batch, tap)):
            add = self._adder(tap)
            with code.loop("k", self.depth, unroll) as k:
                add(k, left)

    def _adder(self, tap: Coords) -> Callable[[Index, Callable[[int], str]], None]:
        """A function that adds a tap's k-th terms, given the left factor of each row."""
        product, kernel, code = self.product, self.kernel, self.code
        before = flatten(tap, product.taps) * product.depth * self.tile.lanes
        packed = self.panel.start(tap)
        weights = packed and pointer(code, "b", packed)
        ahead = self.ahead and pointer(code, "ahead", self.ahead + before)

        def right(k: Index, start: int, width: int) -> str:
            if weights is None:
                value = self.panel.given(tap, k, start, width)
            else:
                at = weights + self.panel.offset(k, start)
                value = code.let(kernel.dtype(product.w), width, access.load(code, at, width))
            return kernel.factor(1, value, width)

        def add(k: Index, left: Callable[[int], str]) -> None:
            if ahead:
                prefetch(code, ahead + k * self.ahead_step)
            self.sums.add(lambda r: kernel.factor(0, left(r), 1), partial(right, k))

        return add
