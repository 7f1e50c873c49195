"""A contraction of small integers, where one lane multiplies two or four terms at once.

An item first copies the terms of a block of rows to its stack, in the type that the instruction
takes and with the padding filled in. So the inner loop knows nothing of taps, borders or strides.
It multiplies the stored values as they are; the zero point's share is where each sum starts.
"""

import math

import numpy as np

from twinfer.graph import ops
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu.integer_block import Block
from twinfer_accel.kernels.cpu.integer_methods import WIDEST, choose_method, has_method
from twinfer_accel.kernels.cpu.loops import between, run_of
from twinfer_accel.kernels.cpu.tiles import MAX_ROWS, prefetch
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import (
    Index,
    ceil_div,
    unflatten,
    vector_pieces,
)
from twinfer_accel.kernels.scalars import CHAR, INT, SHORT, UCHAR, c_type, swizzle
from twinfer_accel.kernels.target import Target
from twinfer_accel.kernels.windows import is_depthwise

_BLOCK_BYTES = 16 * 1024
"""A block shares the first-level cache with a panel of weights."""
_ITEMS_PER_CORE = 8
_MIN_PRODUCTS = 2**16
"""Less work than this is not worth an item."""
_FEW_ROWS = 256
"""With more, the first block's wait for the weights is of no account."""


def fits_a_block(terms: int, target: Target) -> bool:
    return terms > 0 and MAX_ROWS * terms * SHORT.itemsize + 2 * _BLOCK_BYTES <= target.local_bytes


def applies(kernel: Fused) -> bool:
    op = kernel.anchor.op
    if not isinstance(op, ops.Conv | ops.MatMul) or is_depthwise(kernel):
        return False
    x, w = kernel.anchor.sources[:2]
    if kernel.dtype(x) not in (CHAR, UCHAR, SHORT):
        return False
    terms = math.prod(kernel.shape(w)[1:]) if isinstance(op, ops.Conv) else kernel.shape(x)[-1]
    weights = kernel.constant(w)
    if weights is None or not fits_a_block(terms, kernel.target):
        return False
    return has_method(kernel, weights, terms)


class Writer:
    def __init__(self, product: Contraction) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        assert product.weights is not None
        matrices = product.matrices(product.weights)
        method = choose_method(product, matrices)
        self.tile, self.centre = method.tile, method.centre
        self.panels = ceil_div(product.columns, self.tile.columns)
        self.dot = method.define_dot(self.code, self.tile.lanes)
        self.block = Block(product, method.left)
        self.weights = self.code.constant(method.words)
        starts = np.zeros((len(matrices), self.panels * self.tile.columns), np.int32)
        starts[:, : product.columns] = matrices.sum(1, np.int32) * np.int32(-self.block.zero)
        self.starts = self.code.constant(starts)
        split = method.split
        self.further = split and [
            *map(self.code.constant, (split.excess, split.places, split.firsts))
        ]

    def _split(self) -> tuple[int, int]:
        """Into how many blocks of rows and runs of panels. Each run copies its block again."""
        product, tiles = self.product, ceil_div(self.product.rows, self.tile.rows)
        work = max(product.rows, 4) * (product.terms + 32) * product.columns
        wanted = ceil_div(_ITEMS_PER_CORE * self.kernel.target.units, product.batches)
        wanted = max(min(wanted, work // _MIN_PRODUCTS), 1)
        balanced = round(math.sqrt(wanted * 4 * product.rows / product.columns))
        room = _BLOCK_BYTES
        if product.columns * self.block.words * 4 > self.kernel.target.cache_bytes // 2:
            # Each block fetches these weights anew, so it is as large as the second level allows.
            room = min(self.kernel.target.cache_bytes, self.kernel.target.local_bytes) // 4
        cached = ceil_div(tiles, max(room // (self.tile.rows * self.block.words * 4), 1))
        blocks = min(max(min(balanced, wanted), cached), tiles)
        return blocks, min(ceil_div(wanted, blocks), self.panels)

    def write(self) -> None:
        product, code, tile = self.product, self.code, self.tile
        (blocks, runs), tiles = self._split(), ceil_div(product.rows, tile.rows)
        shape = (blocks, product.batches, runs)
        block, batch, run = unflatten(code.work_item(math.prod(shape)), shape)
        first, stop = (end * tile.rows for end in run_of(code, block, blocks, tiles))
        most = ceil_div(tiles, blocks) * tile.rows
        count = self._least(stop - first, Index.of(product.rows) - first, most)
        self.block.declare(most)
        with between(code, "place", Index(), count, most) as place:
            self.block.fill(batch, code.index("row", first + place, product.rows), place)
        if self.centre:
            code.line(f"int shares[{most}];")
            with between(code, "place", Index(), count, most) as place:
                code.line(f"shares[{place}] = (uint){self.block.total(place)} * {self.centre};")
        with between(code, "panel", *run_of(code, run, runs, self.panels), self.panels) as panel:
            for columns, conditions in tile.panel_kinds(panel, product.columns):
                with code.when(conditions):
                    self._write_panel(batch, panel, columns, first, count)

    def _least(self, a: Index, b: Index, most: int) -> Index:
        return self.code.index("count", f"{a} < {b} ? {a} : {b}", most + 1)

    def _write_panel(
        self, batch: Index, panel: Index, columns: int, first: Index, count: Index
    ) -> None:
        """The block holds `count` rows, from the one numbered `first`."""
        product, code, height = self.product, self.code, self.tile.rows
        tiles = (count + (height - 1)) // height
        with between(code, "tile", Index(), tiles, tiles.high) as number:
            top = number * height
            sums = self._sum(product.matrix(batch) * self.panels + panel, top, columns)
            rows = self._least(count - top, Index.of(height), height)
            with between(code, "r", Index(), rows, height) as r:
                row = code.index("row", first + top + r, product.rows)
                share = f" + shares[{top + r}]" if self.centre else ""
                self._finish(batch, row, panel, columns, f"{sums}[{r}]", share)

    def _sum(self, panel: Index, top: Index, columns: int) -> str:
        """Names an array of a tile's sums. Rows past the block's end hold nothing of use."""
        code, tile, block, lanes = self.code, self.tile, self.block, self.tile.lanes
        starts = range(0, columns, lanes)
        firsts = [code.load(self.starts + panel * tile.columns + at, lanes) for at in starts]
        totals = [[code.let(INT, lanes, x, "sum") for x in firsts] for _ in range(tile.rows)]
        # Unrolled, the loads of the next word move up and push sums out of their registers.
        with code.loop("word", block.words, unroll=1) as word:
            self._look_ahead(panel, top, word)
            self._add(totals, top * block.words + word, self.weights, panel * block.words + word)
        if self.further:
            excess, places, ends = self.further
            most = self.product.batches * self.panels * block.words + 1
            first, stop = (code.index("end", code.load(ends + panel + n, 1), most) for n in (0, 1))
            with between(code, "further", first, stop, most) as number:
                word = code.index("word", code.load(places + number, 1), block.words)
                self._add(totals, top * block.words + word, excess, number)
        sums = code.name("sums")
        listed = ", ".join(f"{{{', '.join(row)}}}" for row in totals)
        code.line(f"{c_type(INT, lanes)} {sums}[{tile.rows}][{len(starts)}] = {{{listed}}};")
        return sums

    def _look_ahead(self, panel: Index, top: Index, word: Index) -> None:
        """Each tile of a block fetches its share of the next panel, if few blocks read them."""
        product, tile, words = self.product, self.tile, self.block.words
        if self.panels > 1 and tile.rows < product.rows <= _FEW_ROWS:
            row = tile.columns * 4 // self.block.dtype.itemsize
            step = ceil_div(row, top.high // tile.rows + 1)
            turn = top // tile.rows * words + word
            prefetch(self.code, self.weights + (panel + 1) * (words * row) + turn * step)

    def _add(self, totals: list[list[str]], word: Index, weights: Address, number: Index) -> None:
        """Multiply a `word` of the block and those below it by the `number`-th row of weights."""
        code, block, lanes = self.code, self.block, self.tile.lanes
        first = number * self.tile.columns
        rights = [self._weights(weights, first + n * lanes) for n in range(len(totals[0]))]
        for r, row in enumerate(totals):
            left = code.let(
                INT, lanes, splat(f"{block.name}[{word + r * block.words}]", INT, lanes)
            )
            for total, right in zip(row, rights):
                code.line(f"{total} = {self.dot}({total}, {left}, {right});")

    def _weights(self, table: Address, word: Index) -> str:
        code, lanes, stored = self.code, self.tile.lanes, table.dtype
        if stored.itemsize == self.block.dtype.itemsize:
            words = Address(f"((__global const int *){table.pointer})", word, INT)
            return code.let(INT, lanes, code.load(words, lanes))
        halves = [
            f"as_int8({code.convert(code.load(table + at, 16), stored, SHORT, 16)})"
            for at in ((word + lane) * 2 for lane in range(0, lanes, 8))
        ]
        return code.let(INT, lanes, splat(", ".join(halves), INT, lanes))

    def _finish(
        self, batch: Index, row: Index, panel: Index, columns: int, sums: str, share: str
    ) -> None:
        """`share` adds what the centre of the weights contributes to the row."""
        code, lanes = self.code, self.tile.lanes
        for start, width in vector_pieces(columns, WIDEST):
            value = f"{sums}[{start // lanes}]"
            if width > lanes:
                value = splat(f"{value}, {sums}[{start // lanes + 1}]", INT, width)
            if width < lanes:
                value += swizzle(start % lanes, width)
            at = code.variable("column", panel * self.tile.columns + start, self.product.columns)
            self.product.finish(batch, row, at, width, code.let(INT, width, value + share))


def write(product: Contraction) -> None:
    Writer(product).write()
