"""The left factor of an integer contraction, as its inner loop reads it."""

from collections.abc import Iterator

from twinfer.graph.types import DType
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.index import (
    Index,
    Point,
    Variable,
    ceil_div,
    flatten,
    vector_pieces,
)
from twinfer_accel.kernels.rows import across_lanes
from twinfer_accel.kernels.scalars import CHAR, INT, UCHAR, c_type, literal

_COPY_WIDTH = 16
_LIFTS = {(CHAR, UCHAR): 128, (UCHAR, CHAR): -128}
"""What takes a byte to the type of the other sign, by flipping its top bit."""


class Block:
    """Rows of terms on the stack. A row is a whole number of 32-bit words."""

    def __init__(self, product: Contraction, dtype: DType) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        self.dtype, self.words = dtype, ceil_div(product.terms * dtype.itemsize, 4)
        self.length = self.words * 4 // dtype.itemsize
        self._source = self.kernel.dtype(product.x)
        self._lift = _LIFTS.get((self._source, dtype), 0)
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

    def total(self, place: Index) -> str:
        """Names the sum of a row's terms."""
        code, width, terms = self.code, _COPY_WIDTH, self.product.terms
        start, total = place * self.length, code.let(INT, width, literal(0, INT, width))
        with code.loop("vector", terms // width, unroll=4) as vector:
            held = self._at(start + vector * width, width)
            code.line(f"{total} += {code.convert(held, self.dtype, INT, width)};")
        total = across_lanes(Math(code, INT, width), lambda _, a, b: f"{a} + {b}", total)
        for k in range(terms - terms % _COPY_WIDTH, terms):
            code.line(f"{total} += {self._at(start + k, 1)};")
        return total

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
            self._store(
                first + Index.of(k), width, access.load(self.code, source + Index.of(k), width)
            )

    def _vectors(self, count: int) -> Iterator[tuple[Variable, int]]:
        """Writes a loop over vectors that cover `count`. The last moves back to fit."""
        width = vector_pieces(count, _COPY_WIDTH)[0][1]
        with self.code.loop("vector", count // width, unroll=4) as vector:
            yield self.code.variable("k", vector * width, count), width
        if count % width:
            yield self.code.variable("k", str(count - width), count), width

    def _store(self, at: Index, width: int, value: str) -> None:
        value = self.code.convert(value, self._source, self.dtype, width)
        if self._lift:
            value += f" ^ {literal(self._lift, self.dtype, width)}"
        self.code.line(f"{self._at(at, width)} = {value};")

    def _at(self, at: Index, width: int) -> str:
        vector = c_type(self.dtype, width)
        self.code.helper(f"typedef {vector} {vector}_any __attribute__((aligned(1), may_alias));")
        return f"*({vector}_any *)(({c_type(self.dtype)} *){self.name} + ({at}))"
