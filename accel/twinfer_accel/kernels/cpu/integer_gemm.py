"""A contraction of small integers, where one lane multiplies two or four terms at once.

An item first copies the terms of a block of rows to its stack, in the type that the instruction
takes and with the padding filled in. So the inner loop knows nothing of taps, borders or strides.
It multiplies the stored values as they are; the zero point's share is where each sum starts.
"""

import math
from dataclasses import dataclass

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array, DType
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu import arm, x86
from twinfer_accel.kernels.cpu.integer_block import Block
from twinfer_accel.kernels.cpu.loops import between, run_of
from twinfer_accel.kernels.cpu.tiles import MAX_ROWS, Tile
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
_DEEP = 32
"""From this many terms on, multiplying four at once, not two, pays for adding up each row."""


def _holds(dtype: DType, values: Array) -> bool:
    return np.can_cast(values.dtype, dtype) or np.array_equal(values.astype(dtype), values)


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
    if x86.is_available(kernel.target):
        return _holds(SHORT, weights)
    return _centre_for_quads(kernel, weights, terms) is not None


@dataclass(frozen=True)
class _WordTile(Tile):
    """Each lane multiplies a word of terms."""

    latency: int

    def fits(self, registers: int) -> bool:
        """The sums, a row of weights, one term and one product."""
        return (self.rows + 1) * self.vectors + 2 <= registers

    def panel_cycles(self, vectors: int) -> float:
        """Two multiplies or two loads a cycle."""
        loads = self.rows + vectors
        return max(self.rows * vectors / 2, loads / 2, self.latency) + loads / 8


def _choose_tile(product: Contraction) -> Tile:
    target = product.kernel.target
    lanes, registers = (16, 32) if target.lanes == 16 and product.columns > 8 else (8, 16)
    tiles = (
        _WordTile(rows, vectors, lanes, latency=4 if _has_quads(target) else 1)
        for rows in range(1, min(product.rows, MAX_ROWS) + 1)
        for vectors in range(1, min(ceil_div(product.columns, lanes), 4) + 1)
    )
    fitting = (tile for tile in tiles if tile.fits(registers))
    return min(fitting, key=lambda tile: tile.cycles(product.rows, product.columns))


def _has_quads(target: Target) -> bool:
    return x86.has_vnni(target) or arm.has_dot_products(target)


def _centre_for_quads(kernel: Fused, weights: Array, terms: int) -> int | None:
    """If four terms can be multiplied at once, what to take from the weights so that they fit.

    Unsigned weights less their zero point span 256 values, but not those of a signed byte.
    """
    if not _has_quads(kernel.target) or kernel.dtype(kernel.anchor.sources[0]).itemsize > 1:
        return None
    if _holds(CHAR, weights):
        return 0
    low, high = int(weights.min()), int(weights.max())
    pays = terms >= _DEEP or not x86.is_available(kernel.target)
    return low + 128 if pays and high - low < 256 and _holds(SHORT, weights) else None


class Writer:
    def __init__(self, product: Contraction) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        weights = self.kernel.constant(product.w)
        assert weights is not None
        self.tile = tile = _choose_tile(product)
        self.panels = ceil_div(product.columns, tile.columns)
        centre = _centre_for_quads(self.kernel, weights, product.terms)
        by_quads, self.centre = centre is not None, centre or 0
        term: DType
        define_dot, term = (x86.dot_quads, UCHAR) if by_quads else (x86.dot_pairs, SHORT)
        if arm.has_dot_products(self.kernel.target):
            define_dot, term = arm.dot_quads, CHAR
        self.dot = define_dot(self.code, tile.lanes)
        self.block = Block(product, term)
        # Weights that are read only once are cheaper to widen than to fetch wide.
        stay_bytes = product.rows == tile.rows and _holds(CHAR, weights)
        stored = CHAR if by_quads or stay_bytes else SHORT
        self.weights, self.starts = self._pack(product.matrices(weights), stored)

    def _pack(self, matrices: Array, stored: DType) -> tuple[Address, Address]:
        """Weights as [matrices, panels, words, columns, terms of a word], and the sums' starts."""
        count, terms, columns = matrices.shape
        block, width = self.block, self.tile.columns
        padded = np.zeros((count, block.length, self.panels * width), stored)
        padded[:, :terms, :columns] = matrices - np.int32(self.centre) if self.centre else matrices
        starts = np.zeros((count, self.panels * width), np.int32)
        starts[:, :columns] = matrices.sum(1, np.int32) * np.int32(-block.zero)
        words = padded.reshape(count, block.words, -1, self.panels, width).transpose(0, 3, 1, 4, 2)
        return self.code.constant(words), self.code.constant(starts)

    def _split(self) -> tuple[int, int]:
        """Into how many blocks of rows and runs of panels. Each run copies its block again."""
        product, tiles = self.product, ceil_div(self.product.rows, self.tile.rows)
        work = max(product.rows, 4) * (product.terms + 32) * product.columns
        wanted = ceil_div(_ITEMS_PER_CORE * self.kernel.target.units, product.batches)
        wanted = max(min(wanted, work // _MIN_PRODUCTS), 1)
        balanced = round(math.sqrt(wanted * 4 * product.rows / product.columns))
        cached = ceil_div(tiles, max(_BLOCK_BYTES // (self.tile.rows * self.block.words * 4), 1))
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
            column = (panel * block.words + word) * tile.columns
            rights = [self._weights(column + at) for at in starts]
            for r, row in enumerate(totals):
                term = f"{block.name}[{(top + r) * block.words + word}]"
                left = code.let(INT, lanes, splat(term, INT, lanes))
                for total, right in zip(row, rights):
                    code.line(f"{total} = {self.dot}({total}, {left}, {right});")
        sums = code.name("sums")
        listed = ", ".join(f"{{{', '.join(row)}}}" for row in totals)
        code.line(f"{c_type(INT, lanes)} {sums}[{tile.rows}][{len(starts)}] = {{{listed}}};")
        return sums

    def _weights(self, word: Index) -> str:
        code, lanes, stored = self.code, self.tile.lanes, self.weights.dtype
        if stored.itemsize == self.block.dtype.itemsize:
            words = Address(f"((__global const int *){self.weights.pointer})", word, INT)
            return code.let(INT, lanes, code.load(words, lanes))
        halves = [
            f"as_int8({code.convert(code.load(self.weights + at, 16), stored, SHORT, 16)})"
            for at in ((word + lane) * 2 for lane in range(0, lanes, 8))
        ]
        return code.let(INT, lanes, splat(", ".join(halves), INT, lanes))

    def _finish(
        self, batch: Index, row: Index, panel: Index, columns: int, sums: str, share: str
    ) -> None:
        """`share` adds what the centre of the weights contributes to the row."""
        code, lanes = self.code, self.tile.lanes
        for start, width in vector_pieces(columns, lanes):
            value = f"{sums}[{start // lanes}]"
            if width < lanes:
                value += swizzle(start % lanes, width)
            at = code.variable("column", panel * self.tile.columns + start, self.product.columns)
            self.product.finish(batch, row, at, width, code.let(INT, width, value + share))


def write(product: Contraction) -> None:
    Writer(product).write()
