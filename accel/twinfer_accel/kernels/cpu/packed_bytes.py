"""A product with 4-bit weights whose model lets the left factor be rounded to bytes.

An item rounds its rows onto the stack. A block's products are then summed exactly, in integers,
and scaled once.
"""

import math

from twinfer.graph import ops
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu import arm, x86
from twinfer_accel.kernels.cpu.gemm import TileWriter, Tiling
from twinfer_accel.kernels.cpu.integer_methods import has_quads
from twinfer_accel.kernels.cpu.loops import between, fitted, run_of
from twinfer_accel.kernels.cpu.masks import wanted_rows
from twinfer_accel.kernels.cpu.packed import Strips, widening
from twinfer_accel.kernels.cpu.panels import Panel
from twinfer_accel.kernels.cpu.tiles import Tile, on_stack
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, ceil_div, unflatten
from twinfer_accel.kernels.rows import across_lanes
from twinfer_accel.kernels.scalars import CHAR, FLOAT, INT, UCHAR

_WIDTH = 16
"""Terms that are rounded at once."""
_IN_SHORTS = 32
"""The products of this many terms fit the two 16-bit halves of a lane."""
_LONGEST_BLOCK = 4096
"""Its sum is still a whole number that a float holds."""
_ROWS, _TILES = 4, 4
"""Of a tile, and the tiles of an item."""
_ITEMS_PER_CORE, _MOST_PANELS = 4, 128


def applies(kernel: Fused) -> bool:
    op, maker, target = kernel.anchor.op, widening(kernel), kernel.target
    if not (
        maker and isinstance(op, ops.MatMul) and isinstance(packing := maker.op, ops.Dequantize)
    ):
        return False
    return (
        (x86.is_available(target) or arm.has_dot_products(target))
        and kernel.group.context.precision == "float32"
        and packing.bits == 4
        and packing.block == op.byte_block <= _LONGEST_BLOCK
        and packing.block % _WIDTH == packing.depth % packing.block == 0
        and all(kernel.dtype(zeros) == UCHAR for zeros in maker.sources[2:])
        and 2 * _ROWS * _TILES * packing.depth <= target.local_bytes
    )


class _Rows:
    """`count` rows from the one numbered `first`, as bytes, with each block's step and sum."""

    def __init__(self, product: Contraction, block: int, first: Index, count: int) -> None:
        self.product, self.code, self.first = product, product.kernel.code, first
        self.block, self.blocks = block, product.depth // block
        self.words = on_stack(self.code, "bytes", INT, count * product.depth // 4)
        self.steps = on_stack(self.code, "steps", FLOAT, count * self.blocks)
        self.totals = on_stack(self.code, "totals", FLOAT, count * self.blocks)
        with self.code.loop("place", count, unroll=1) as place:
            coords = product.row_coords(Index(), first + place)
            assert coords is not None
            with (
                self.code.when(wanted_rows(product.kernel, [coords])),
                self.code.loop("block", self.blocks, unroll=1) as number,
            ):
                self._round(place, number)

    def _terms(self, place: Index, block: Index, vector: Index) -> str:
        product = self.product
        k = self.code.variable("k", block * self.block + vector * _WIDTH, product.depth)
        coords, _ = product.left(Index(), self.first + place, (), Index.of(k))
        return product.kernel.value(product.x, Point(coords, k, _WIDTH))

    def _round(self, place: Index, block: Index) -> None:
        code, vectors, at = self.code, self.block // _WIDTH, place * self.blocks + block
        floats, ints = Math(code, FLOAT, _WIDTH), Math(code, INT, _WIDTH)
        # As integers, the sizes of floats keep their order, and a NaN is the largest.
        sizes = ints.let("0")
        with code.loop("vector", vectors, unroll=2) as vector:
            size = ints.let(f"as_int16({self._terms(place, block, vector)}) & 0x7FFFFFFF")
            code.line(f"{sizes} = {ints.extreme(sizes, '>', size)};")
        largest = across_lanes(ints, lambda m, a, b: m.extreme(a, ">", b), sizes)
        peak = code.let(FLOAT, 1, f"as_float({largest})")
        is_usual = f"{peak} >= {ops.SMALLEST_BYTE_BLOCK.hex()}f && {peak} < INFINITY"
        gain, total = code.let(FLOAT, 1, f"{is_usual} ? 127.0f / {peak} : 0.0f"), ints.let("0")
        with code.loop("vector", vectors, unroll=2) as vector:
            scaled = floats.let(f"{self._terms(place, block, vector)} * {gain}")
            whole = floats.let(floats.nearest(floats.let(f"{scaled} == {scaled} ? {scaled} : 0")))
            steps = ints.let(code.convert(whole, FLOAT, INT, _WIDTH))
            code.line(f"{total} += {steps};")
            held = code.convert(ints.clamp(steps, -128, 127), INT, CHAR, _WIDTH)
            # A word's low codes are its even terms, and its high codes the odd ones.
            word = self.words + at * (self.block // 4) + vector * 4
            access.store(code, word, 4, f"as_int4(({held}).s024613578ace9bdf)")
        access.store(code, self.steps + at, 1, f"{is_usual} ? {peak} / 127.0f : {peak} - {peak}")
        summed = across_lanes(ints, lambda _, a, b: f"{a} + {b}", total)
        access.store(code, self.totals + at, 1, f"(float){summed}")


class _TileWriter(TileWriter):
    def __init__(self, panel: Panel, strips: Strips, rows: _Rows, place: Index) -> None:
        super().__init__(panel, rows.first + place)
        self._strips, self._left, self._place = strips, rows, place
        first = panel.number * panel.tile.vectors
        self._own = [first + n for n in range(len(self.sums.vectors))]
        self._ints = Math(self.code, INT, panel.tile.lanes)

    def _multiply(self) -> None:
        code, left, lanes = self.code, self._left, self.tile.lanes
        with code.loop("block", left.blocks, unroll=1) as block:
            sums = self._of_block(block)
            for n, strip in enumerate(self._own):
                scale, *zeros = self._strips.factors(strip, block)
                for r, row in enumerate(sums):
                    at = (self._place + r) * left.blocks + block
                    step, total = (
                        access.load(code, table + at, 1) for table in (left.steps, left.totals)
                    )
                    whole = code.convert(row[n], INT, FLOAT, lanes)
                    centred = code.let(FLOAT, lanes, f"{whole} - {[*zeros, '8.0f'][0]} * {total}")
                    code.line(f"{self.sums.names[n]}[{r}] += {centred} * ({step} * {scale});")

    def _of_block(self, block: Index) -> list[list[str]]:
        """Names, for each row and strip, the sums of codes times bytes."""
        code, lanes, size = self.code, self.tile.lanes, self._left.block
        sums, first = self._zeros(), block * (size // 8)
        if has_quads(code.target):
            quads = arm.dot_quads if arm.has_dot_products(code.target) else x86.dot_quads
            self._add(sums, quads(code, lanes), first, size // 8)
            return sums
        words = math.gcd(size, _IN_SHORTS) // 8
        with code.loop("part", size // 8 // words, unroll=1) as part:
            shorts, widen = self._zeros(), x86.dot_pairs(code, lanes)
            self._add(shorts, x86.dot_quads_in_shorts(code, lanes), first + part * words, words)
            for totals, parts in zip(sums, shorts):
                for total, held in zip(totals, parts):
                    code.line(f"{total} = {widen}({total}, {held}, {self._ints.number(0x10001)});")
        return sums

    def _zeros(self) -> list[list[str]]:
        return [[self._ints.let("0") for _ in self._own] for _ in self.rows]

    def _add(self, sums: list[list[str]], dot: str, first: Index, count: int) -> None:
        """Multiply `count` words of codes, from the one numbered `first`."""
        code, m, length = self.code, self._ints, self.product.depth // 4
        with code.loop("word", count, unroll=1) as word:
            words = [self._strips.word(strip, first + word) for strip in self._own]
            for strip in self._own:
                self._strips.look_ahead(strip, first + word)
            for half in range(2):
                codes = [m.let(f"{packed} >> {4 * half} & 0x0F0F0F0F") for packed in words]
                for r, totals in enumerate(sums):
                    at = self._left.words + (self._place + r) * length + (first + word) * 2 + half
                    terms = m.let(splat(access.load(code, at, 1), INT, m.width))
                    for total, own in zip(totals, codes):
                        code.line(f"{total} = {dot}({total}, {own}, {terms});")


def write(product: Contraction) -> None:
    """An item takes a chunk of rows through a run of panels. The last chunk moves back to fit."""
    kernel, code, height = product.kernel, product.kernel.code, min(product.rows, _ROWS)
    tile = Tile(height, 4 if height == 1 else 2, max(kernel.target.lanes, 8))
    strips, count = Strips(kernel, tile.lanes, signed=False), min(product.rows, _ROWS * _TILES)
    chunks, panels = ceil_div(product.rows, count), ceil_div(product.columns, tile.columns)
    wanted = ceil_div(_ITEMS_PER_CORE * kernel.target.units, chunks)
    runs = min(max(wanted, ceil_div(panels, _MOST_PANELS)), panels)
    run, chunk = unflatten(code.work_item(runs * chunks), (runs, chunks))
    last = product.rows - count
    first = code.index("row", fitted(chunk * count, last), last + 1)
    rows, tiling = _Rows(product, strips.op.block, first, count), Tiling(tile, 1, count)
    with between(code, "panel", *run_of(code, run, runs, panels), panels) as panel:
        for columns, conditions in tile.panel_kinds(panel, product.columns):
            with code.when(conditions), code.loop("tile", tiling.count, unroll=1) as number:
                whole_vectors = ceil_div(columns, tile.lanes) * tile.lanes
                part = Panel(product, tile, Index(), panel, whole_vectors)
                writer = _TileWriter(part, strips, rows, tiling.first_row(code, number))
                writer.multiply_if_wanted()
                part.columns = columns
                writer.finish()
