"""A contraction of small integers on x86, where one lane multiplies two or four terms at once.

An item first copies the terms of a block of rows to its stack, in the type that the instruction
takes and with the padding filled in. So the inner loop knows nothing of taps, borders or strides.
It multiplies the stored values as they are; the zero point's share is where each sum starts.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array, DType
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu import x86
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import (
    Index,
    Point,
    Variable,
    ceil_div,
    flatten,
    unflatten,
    vector_pieces,
)
from twinfer_accel.kernels.scalars import INT, c_type, literal, swizzle
from twinfer_accel.kernels.windows import is_depthwise

_CHAR, _UCHAR, _SHORT = np.dtype("int8"), np.dtype("uint8"), np.dtype("int16")

_MAX_TERMS = 2**15
"""A tile's rows must fit a thread's stack."""
_BLOCK_BYTES = 16 * 1024
"""A block shares the first-level cache with a panel of weights."""
_ITEMS_PER_CORE = 8
_MIN_PRODUCTS = 2**16
"""Less work than this is not worth an item."""
_COPY_WIDTH = 16


def _holds(dtype: DType, values: Array) -> bool:
    return np.can_cast(values.dtype, dtype) or np.array_equal(values.astype(dtype), values)


def applies(kernel: Fused) -> bool:
    op = kernel.anchor.op
    if not isinstance(op, ops.Conv | ops.MatMul) or is_depthwise(kernel):
        return False
    x, w = kernel.anchor.sources[:2]
    if not x86.is_available(kernel.target) or kernel.dtype(x) not in (_CHAR, _UCHAR, _SHORT):
        return False
    terms = math.prod(kernel.shape(w)[1:]) if isinstance(op, ops.Conv) else kernel.shape(x)[-1]
    weights = kernel.constant(w)
    return weights is not None and 0 < terms <= _MAX_TERMS and _holds(_SHORT, weights)


@dataclass(frozen=True)
class _Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int, latency: int) -> float:
        """For each word of terms: two multiplies or two loads a cycle."""

        def panel(vectors: int) -> float:
            loads = self.rows + vectors
            return max(self.rows * vectors / 2, loads / 2, latency) + loads / 8

        full, rest = divmod(ceil_div(columns, self.lanes), self.vectors)
        return ceil_div(rows, self.rows) * (full * panel(self.vectors) + (rest and panel(rest)))


def _choose_tile(product: Contraction) -> _Tile:
    """Registers hold the sums, a row of weights, one term and one product."""
    target = product.kernel.target
    lanes, registers = (16, 32) if target.lanes == 16 and product.columns > 8 else (8, 16)
    tiles = [
        _Tile(rows, vectors, lanes)
        for rows in range(1, min(product.rows, 8) + 1)
        for vectors in range(1, min(ceil_div(product.columns, lanes), 4) + 1)
        if (rows + 1) * vectors + 2 <= registers
    ]
    latency = 4 if x86.has_vnni(target) else 1
    return min(tiles, key=lambda tile: tile.cycles(product.rows, product.columns, latency))


class _Block:
    """Rows of terms on the stack. A row is a whole number of 32-bit words."""

    def __init__(self, product: Contraction, dtype: DType) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        self.dtype, self.words = dtype, ceil_div(product.terms * dtype.itemsize, 4)
        self.length = self.words * 4 // dtype.itemsize
        self._source = self.kernel.dtype(product.x)
        self._lift = 128 if (self._source, dtype) == (_CHAR, _UCHAR) else 0
        self.zero = product.zero_point + self._lift
        self.name = self.code.name("block")

    def declare(self, rows: int) -> None:
        self.code.line(f"int {self.name}[{rows * self.words}] __attribute__((aligned(64)));")

    def fill(self, batch: Index, row: Index, place: Index) -> None:
        product, code, start = self.product, self.code, place * self.length
        corners = (tuple(Index.of((n - 1) * last) for n in product.taps) for last in (0, 1))
        interior = [test for tap in corners for test in product.left(batch, row, tap, Index())[1]]
        if not self._has_adjacent_taps(batch, row):
            self._fill_by_taps(batch, row, start)
            return
        *outer, last = product.taps
        with code.when(interior), code.loops("tap", outer) as leading:
            tap = (*leading, Index())
            address = self.kernel.address(product.x, product.left(batch, row, tap, Index())[0])
            assert address is not None
            self._copy(address, start + flatten(tap, product.taps) * product.depth, last)
        if interior:
            with code.block("else"):
                self._fill_by_taps(batch, row, start)

    def _has_adjacent_taps(self, batch: Index, row: Index) -> bool:
        """Whether the terms under a row of the window lie side by side."""
        product = self.product
        taps = [Variable(f"tap{axis}", extent) for axis, extent in enumerate(product.taps)]
        k = Variable("k", product.depth)
        coords, _ = product.left(batch, row, tuple(map(Index.of, taps)), Index.of(k))
        address = self.kernel.address(product.x, coords)
        if not (address and taps and taps[-1].extent > 1):
            return False
        return address.offset.step(taps[-1]) == k.extent and address.offset.step(k) == 1

    def _fill_by_taps(self, batch: Index, row: Index, start: Index) -> None:
        product, code = self.product, self.code
        with code.loops("tap", product.taps) as tap:
            first = start + flatten(tap, product.taps) * product.depth
            guards = product.left(batch, row, tap, Index())[1]
            with code.when(guards):
                for k, width in self._vectors(product.depth):
                    point = Point(product.left(batch, row, tap, Index.of(k))[0], k, width)
                    self._store(first + Index.of(k), width, self.kernel.value(product.x, point))
            if guards:
                with code.block("else"):
                    for k, width in self._vectors(product.depth):
                        padding = literal(product.zero_point, self._source, width)
                        self._store(first + Index.of(k), width, padding)

    def _copy(self, source: Address, first: Index, taps: int) -> None:
        for k, width in self._vectors(taps * self.product.depth):
            self._store(first + Index.of(k), width, self.code.load(source + Index.of(k), width))

    def _vectors(self, count: int) -> Iterator[tuple[Variable, int]]:
        """Writes a loop over vectors that cover `count`. The last moves back to fit."""
        width = vector_pieces(count, _COPY_WIDTH)[0][1]
        with self.code.loop("vector", count // width, unroll=4) as vector:
            yield self.code.variable("k", vector * width, count), width
        if count % width:
            yield self.code.variable("k", str(count - width), count), width

    def _store(self, at: Index, width: int, value: str) -> None:
        code, vector = self.code, c_type(self.dtype, width)
        value = code.convert(value, self._source, self.dtype, width)
        if self._lift:
            value += f" ^ {literal(self._lift, self.dtype, width)}"
        code.helper(f"typedef {vector} {vector}_any __attribute__((aligned(1), may_alias));")
        code.line(f"*({vector}_any *)(({c_type(self.dtype)} *){self.name} + ({at})) = {value};")


class _Writer:
    def __init__(self, product: Contraction) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        weights = self.kernel.constant(product.w)
        assert weights is not None
        self.tile = tile = _choose_tile(product)
        self.panels = ceil_div(product.columns, tile.columns)
        has_bytes = _holds(_CHAR, weights)
        by_quads = has_bytes and self.kernel.dtype(product.x).itemsize == 1
        by_quads &= x86.has_vnni(self.kernel.target)
        self.dot = (x86.dot_quads if by_quads else x86.dot_pairs)(self.code, tile.lanes)
        self.block = _Block(product, _UCHAR if by_quads else _SHORT)
        # Weights that are read only once are cheaper to widen than to fetch wide.
        stored = _CHAR if by_quads or (has_bytes and product.rows == tile.rows) else _SHORT
        self.weights, self.starts = self._pack(product.matrices(weights), stored)

    def _pack(self, matrices: Array, stored: DType) -> tuple[Address, Address]:
        """Weights as [matrices, panels, words, columns, terms of a word], and the sums' starts."""
        count, terms, columns = matrices.shape
        block, width = self.block, self.tile.columns
        padded = np.zeros((count, block.length, self.panels * width), stored)
        padded[:, :terms, :columns] = matrices
        starts = padded.sum(1, np.int32) * np.int32(-block.zero)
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
        most = ceil_div(tiles, blocks) * tile.rows
        start, stop = (f"{_share(block + n, tiles, blocks)} * {tile.rows}" for n in (0, 1))
        first = code.index("first", start, product.rows)
        count = code.let(INT, 1, f"({block} == {blocks - 1} ? {product.rows} : {stop}) - {first}")
        self.block.declare(most)
        with self._loop("place", 0, count, most) as place:
            self.block.fill(batch, code.index("row", first + place, product.rows), place)
        full, rest = divmod(product.columns, tile.columns)
        start, stop = (_share(run + n, self.panels, runs) for n in (0, 1))
        with self._loop("panel", start, stop, self.panels) as panel:
            for columns, low, high in (tile.columns, 0, full), (rest, full, self.panels):
                if low == high:
                    continue
                with (
                    code.when(panel.within(low, high)),
                    self._loop("top", 0, count, most, tile.rows) as top,
                ):
                    sums = self._sum(product.matrix(batch) * self.panels + panel, top, columns)
                    left = f"({count} - {top} < {tile.rows} ? {count} - {top} : {tile.rows})"
                    with self._loop("r", 0, left, tile.rows) as r:
                        row = code.index("row", first + top + r, product.rows)
                        self._finish(batch, row, panel, columns, f"{sums}[{r}]")

    @contextmanager
    def _loop(
        self, stem: str, start: int | str, stop: str, extent: int, step: int = 1
    ) -> Iterator[Index]:
        name = self.code.name(stem)
        self.code.line("#pragma unroll 1")
        with self.code.block(f"for (int {name} = {start}; {name} < {stop}; {name} += {step})"):
            yield Index.of(Variable(name, extent))

    def _sum(self, panel: Index, top: Index, columns: int) -> str:
        """Names an array of a tile's sums. Rows past the block's end hold nothing of use."""
        code, tile, block, lanes = self.code, self.tile, self.block, self.tile.lanes
        starts = range(0, columns, lanes)
        firsts = [code.load(self.starts + panel * tile.columns + at, lanes) for at in starts]
        totals = [[code.let(INT, lanes, x, "sum") for x in firsts] for _ in range(tile.rows)]
        with code.loop("word", block.words, unroll=2) as word:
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
            f"as_int8({code.convert(code.load(self.weights + at, 16), stored, _SHORT, 16)})"
            for at in ((word + lane) * 2 for lane in range(0, lanes, 8))
        ]
        return code.let(INT, lanes, splat(", ".join(halves), INT, lanes))

    def _finish(self, batch: Index, row: Index, panel: Index, columns: int, sums: str) -> None:
        code, lanes = self.code, self.tile.lanes
        for start, width in vector_pieces(columns, lanes):
            value = f"{sums}[{start // lanes}]" + swizzle(start % lanes, width) * (width < lanes)
            at = code.variable("column", panel * self.tile.columns + start, self.product.columns)
            self.product.finish(batch, row, at, width, code.let(INT, width, value))


def _share(part: Index, count: int, parts: int) -> str:
    """Where a part starts, if `count` things are dealt out evenly."""
    return f"(int)((long)({part}) * {count} / {parts})"


def write(product: Contraction) -> None:
    _Writer(product).write()
