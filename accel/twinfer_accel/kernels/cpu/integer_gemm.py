"""A contraction of small integers, where one lane multiplies two or four terms at once.

An item first copies the terms of a block of rows to its stack, in the type that the instruction
takes and with the padding filled in. So the inner loop knows nothing of taps, borders or strides.
It multiplies the stored values as they are; the zero point's share is where each sum starts.
"""

import math

import numpy as np

from twinfer.graph import ops
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu.integer_block import Block
from twinfer_accel.kernels.cpu.integer_methods import WIDEST, choose_method, has_method
from twinfer_accel.kernels.cpu.loops import between
from twinfer_accel.kernels.cpu.row_blocks import BlockWriter, fits_a_block
from twinfer_accel.kernels.cpu.tiles import prefetch
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, ceil_div, vector_pieces
from twinfer_accel.kernels.scalars import CHAR, INT, SHORT, UCHAR, c_type, swizzle
from twinfer_accel.kernels.windows import is_depthwise

_FEW_ROWS = 256
"""With more, the first block's wait for the weights is of no account."""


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


class _Writer(BlockWriter):
    def __init__(self, product: Contraction) -> None:
        assert product.weights is not None
        matrices = product.matrices(product.weights)
        method = choose_method(product, matrices)
        super().__init__(product, Block(product, method.left), method.tile, method.centre)
        self.dot = method.define_dot(self.code, self.tile.lanes)
        self.weights = self.code.constant(method.words)
        starts = np.zeros((len(matrices), self.panels * self.tile.columns), np.int32)
        starts[:, : product.columns] = matrices.sum(1, np.int32) * np.int32(-self.block.zero)
        self.starts = self.code.constant(starts)
        split = method.split
        self.further = split and [
            *map(self.code.constant, (split.excess, split.places, split.firsts))
        ]

    def _sum(self, panel: Index, top: Index, columns: int) -> str:
        code, tile, block, lanes = self.code, self.tile, self.block, self.tile.lanes
        starts = range(0, columns, lanes)
        firsts = [
            access.load(code, self.starts + panel * tile.columns + at, lanes) for at in starts
        ]
        totals = [[code.let(INT, lanes, x, "sum") for x in firsts] for _ in range(tile.rows)]
        # Unrolled, the loads of the next word move up and push sums out of their registers.
        with code.loop("word", block.words, unroll=1) as word:
            self._look_ahead(panel, top, word)
            self._add(totals, top * block.words + word, self.weights, panel * block.words + word)
        if self.further:
            excess, places, ends = self.further
            most = self.product.batches * self.panels * block.words + 1
            first, stop = (
                code.index("end", access.load(code, ends + panel + n, 1), most) for n in (0, 1)
            )
            with between(code, "further", first, stop, most) as number:
                word = code.index("word", access.load(code, places + number, 1), block.words)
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
            return code.let(INT, lanes, access.load(code, words, lanes))
        halves = [
            f"as_int8({code.convert(access.load(code, table + at, 16), stored, SHORT, 16)})"
            for at in ((word + lane) * 2 for lane in range(0, lanes, 8))
        ]
        return code.let(INT, lanes, splat(", ".join(halves), INT, lanes))

    def _finish(
        self, batch: Index, row: Index, panel: Index, columns: int, sums: str, share: str
    ) -> None:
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
    _Writer(product).write()
