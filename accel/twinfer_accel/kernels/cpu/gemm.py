"""A contraction on a CPU, as a BLAS would: a register tile over packed weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu.loops import ITEMS_PER_CORE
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
from twinfer_accel.kernels.scalars import c_type, literal, swizzle
from twinfer_accel.kernels.target import Target

_CHUNK_BYTES = 96 * 1024
"""The input rows of one chunk stay in the second-level cache while all panels pass."""
_DEEP = 8
"""From this depth on, choosing a pointer for each row and tap costs next to nothing."""
_MAX_ROWS = 8
"""Each row of a tile may need a general register for its pointer."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def fits(self, target: Target) -> bool:
        """The sums, one factor's values, and one of the other's."""
        return self.rows * self.vectors + min(self.rows, self.vectors) + 1 <= target.registers

    def cycles(self, rows: int, columns: int) -> float:
        """For each term: two FMAs or two loads a cycle, and an FMA's latency of four."""

        def panel(vectors: int) -> float:
            loads = self.rows + vectors
            return max(self.rows * vectors / 2, loads / 2, 4) + loads / 8

        full, rest = divmod(ceil_div(columns, self.lanes), self.vectors)
        return ceil_div(rows, self.rows) * (full * panel(self.vectors) + (rest and panel(rest)))


def choose_tile(rows: int, columns: int, target: Target) -> Tile:
    lanes = min(target.lanes, max(4, 1 << (columns - 1).bit_length()))
    tiles = [
        Tile(height, vectors, lanes)
        for height in range(1, min(rows, _MAX_ROWS) + 1)
        for vectors in range(1, min(ceil_div(columns, lanes), 8) + 1)
    ]
    return min((t for t in tiles if t.fits(target)), key=lambda t: t.cycles(rows, columns))


def write(product: Contraction) -> None:
    """An item takes one panel of columns through one chunk of rows."""
    code, target = product.kernel.code, product.kernel.target
    tile = choose_tile(product.rows, product.columns, target)
    panels = ceil_div(product.columns, tile.columns)
    wanted = ceil_div(ITEMS_PER_CORE * target.units, panels * product.batches)
    cached = ceil_div(product.rows * product.depth * product.dtype.itemsize, _CHUNK_BYTES)
    tiles = product.rows // tile.rows
    chunks = min(max(wanted, cached), tiles)
    shape = (chunks, product.batches, panels)
    chunk, batch, panel = unflatten(code.work_item(chunks * product.batches * panels), shape)
    first, stop = (f"(int)((long)({chunk + n}) * {tiles} / {chunks}) * {tile.rows}" for n in (0, 1))
    code.line(f"const int stop = {chunk} == {chunks - 1} ? {product.rows} : {stop};")
    full, rest = divmod(product.columns, tile.columns)
    for columns, start, end in (tile.columns, 0, full), (rest, full, panels):
        if start == end:
            continue
        rows = f"for (int next = {first}; next < stop; next += {tile.rows})"
        with code.when(panel.within(start, end)), code.block(rows):
            # The last tile moves back to fit. It repeats only rows of this same item.
            last = product.rows - tile.rows
            row = code.index("row", f"next < {last} ? next : {last}", last + 1)
            _TileWriter(product, tile, batch, row, panel, columns).write()


class _TileWriter:
    def __init__(
        self, product: Contraction, tile: Tile, batch: Index, row: Index, panel: Index, columns: int
    ) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        self.tile, self.batch, self.panel, self.columns = tile, batch, panel, columns
        self.first_row = row
        self.rows = [row + offset for offset in range(tile.rows)]
        self.panels = product.packed(batch, panel, tile.columns, product.terms)
        # Packed panels are padded to whole vectors. Weights given at run time are read exactly.
        padded = columns if self.panels is None else ceil_div(columns, tile.lanes) * tile.lanes
        self.vectors = vector_pieces(padded, tile.lanes)
        self.sums = [self.code.name("sum") for _ in self.vectors]

    def write(self) -> None:
        product, code, dtype = self.product, self.code, self.product.dtype
        for total, (_, width) in zip(self.sums, self.vectors):
            zeros = ", ".join([literal(0, dtype, width)] * self.tile.rows)
            code.line(f"{c_type(dtype, width)} {total}[{self.tile.rows}] = {{{zeros}}};")
        if product.terms:
            self._sum()
        with code.loop("r", self.tile.rows, unroll=self.tile.rows) as r:
            for total, (start, width) in zip(self.sums, self.vectors):
                for first, narrow in vector_pieces(min(width, self.columns - start), width):
                    value = f"{total}[{r}]" + (swizzle(first, narrow) if narrow < width else "")
                    column, held = self._column(start + first), code.let(dtype, narrow, value)
                    product.finish(self.batch, self.first_row + r, column, narrow, held)

    def _column(self, start: int) -> Variable:
        at = self.panel * self.tile.columns + start
        return self.code.variable("column", at, self.product.columns)

    def _sum(self) -> None:
        product, code = self.product, self.code
        k = Variable("k", product.depth)
        any_tap = tuple(Index.of(Variable(f"tap{i}", n)) for i, n in enumerate(product.taps))
        coords, guards = product.left(self.batch, self.first_row, any_tap, Index.of(k))
        address = self.kernel.address(product.x, coords)
        if address and address.offset.step(k) == 1 and (product.depth >= _DEEP or not guards):
            self._sum_through_pointers()
            return
        ends = [tuple(Index.of((n - 1) * last) for n in product.taps) for last in (0, 1)]
        interior = [
            test
            for row in self.rows
            for tap in ends
            for test in product.left(self.batch, row, tap, Index())[1]
        ]
        if not guards or not interior:
            self._sum_through_values(guarded=bool(guards))
            return
        with code.when(interior):
            self._sum_through_values(guarded=False)
        with code.block("else"):
            self._sum_through_values(guarded=True)

    def _sum_through_pointers(self) -> None:
        """A row whose tap lies in the padding points at a row of zeros."""
        product, code = self.product, self.code
        with code.loops("tap", product.taps) as tap, code.when(product.uses_tap(self.batch, tap)):
            starts = [self._row_start(row, tap) for row in self.rows]
            with code.loop("k", product.depth, unroll=2) as k:
                self._multiply(tap, k, lambda r: self.kernel.load(starts[r] + k, Point(())))

    def _row_start(self, row: Index, tap: Coords) -> Address:
        product, name = self.product, self.code.name("a")
        coords, guards = product.left(self.batch, row, tap, Index())
        address = self.kernel.address(product.x, coords)
        assert address is not None
        start, dtype = str(address), address.dtype
        if guards:
            zeros = self.kernel.table(
                "zeros", lambda: np.full(product.depth, product.zero_point, dtype)
            )
            start = f"{' & '.join(f'({test})' for test in guards)} ? {start} : {zeros.pointer}"
        self.code.line(f"__global const {c_type(dtype)} *{name} = {start};")
        return Address(name, Index(), dtype)

    def _sum_through_values(self, guarded: bool) -> None:
        product, kernel, code = self.product, self.kernel, self.code
        dtype = kernel.dtype(product.x)
        unroll = product.depth if product.depth < _DEEP and not guarded else 1
        with (
            code.loops("tap", product.taps) as tap,
            code.when(product.uses_tap(self.batch, tap)),
            code.loop("k", product.depth, unroll) as k,
        ):

            def left(r: int) -> str:
                coords, guards = product.left(self.batch, self.rows[r], tap, k)
                if not guarded:
                    return kernel.value(product.x, Point(coords))
                value = code.let(dtype, 1, literal(product.zero_point, dtype))
                with code.when(guards):
                    code.line(f"{value} = {kernel.value(product.x, Point(coords))};")
                return value

            self._multiply(tap, k, left)

    def _multiply(self, tap: Coords, k: Index, left: Callable[[int], str]) -> None:
        """One term of every sum. The factor with fewer values is the one held in registers."""
        code, dtype = self.code, self.product.dtype
        rows, vectors = range(self.tile.rows), range(len(self.vectors))
        pairs: Sequence[tuple[int, int]] = [(r, v) for r in rows for v in vectors]
        if len(vectors) > len(rows):
            pairs = sorted(pairs, key=lambda pair: pair[1])
        lefts: dict[int, str] = {}
        rights: dict[int, str] = {}
        for r, v in pairs:
            if v not in rights:
                right = self._right(tap, k, *self.vectors[v])
                rights[v] = self.kernel.factor(1, right, self.vectors[v][1])
            if r not in lefts:
                lefts[r] = self.kernel.factor(0, left(r), 1)
            a = splat(lefts[r], dtype, self.vectors[v][1])
            code.accumulate(f"{self.sums[v]}[{r}]", a, rights[v], dtype)

    def _right(self, tap: Coords, k: Index, start: int, width: int) -> str:
        product, kernel, code = self.product, self.kernel, self.code
        if self.panels is None:
            column = self._column(start)
            coords = product.right(self.batch, tap, k, Index.of(column))
            return kernel.value(product.w, Point(coords, column, width))
        term = flatten((*tap, k), (*product.taps, product.depth))
        vector = code.load(self.panels + term * self.tile.columns + start, width)
        return code.let(kernel.dtype(product.w), width, vector)
