"""The right factor of a contraction, a few columns at a time.

Weights are packed in strips that are one vector wide, and a panel is a few neighbouring strips.
So the packed weights are the same for every tile, and every shape of a model can share them.
"""

import math

from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu.tiles import Tile, on_stack
from twinfer_accel.kernels.index import (
    Coords,
    Index,
    Point,
    Variable,
    ceil_div,
    flatten,
    vector_pieces,
)
from twinfer_accel.kernels.scalars import literal

_SKEW = 2
"""Unused terms after each strip, so that a panel's strips fall in different sets of the cache."""


class Panel:
    """The `columns` of one panel, over `depth` of the depth from `first`: by default, all."""

    def __init__(
        self, product: Contraction, tile: Tile, batch: Index, number: Index, columns: int
    ) -> None:
        self.product, self.tile, self.batch = product, tile, batch
        self.number, self.columns = number, columns
        self.first, self.depth = Index(), product.depth
        self.strip = (product.terms + _SKEW) * tile.lanes
        """How far apart the strips lie, in elements."""
        self.constant = None if product.weights is None else self._packed()
        self._copy: Address | None = None

    def _packed(self) -> Address:
        product, lanes = self.product, self.tile.lanes
        table = product.kernel.table("strips", lambda: product.panels(lanes, self.strip // lanes))
        before = product.matrix(self.batch) * ceil_div(product.columns, lanes)
        return table + (before + self.number * self.tile.vectors) * self.strip

    @property
    def vectors(self) -> list[tuple[int, int]]:
        """A packed panel is padded to whole vectors. Any other is read exactly."""
        lanes, is_packed = self.tile.lanes, self.constant or self._copy
        padded = ceil_div(self.columns, lanes) * lanes
        return vector_pieces(padded if is_packed else self.columns, lanes)

    def column(self, start: int) -> Variable:
        at = self.number * self.tile.columns + start
        return self.product.kernel.code.variable("column", at, self.product.columns)

    def start(self, tap: Coords) -> Address | None:
        """Where a tap's weights start, if they are packed."""
        number, width = flatten(tap, self.product.taps), self.tile.lanes
        if self.constant:
            return self.constant + (number * self.product.depth + self.first) * width
        return self._copy and self._copy + number * self.depth * width

    def offset(self, k: Index, column: int) -> Index:
        """From `start` to a column's weight for the k-th term."""
        strip, lane = divmod(column, self.tile.lanes)
        return k * self.tile.lanes + (strip * self.strip + lane)

    def given(self, tap: Coords, k: Index, start: int, width: int) -> str:
        """Name some weights as they lie in their tensor."""
        product, column = self.product, self.column(start)
        coords = product.right(self.batch, tap, self.first + k, Index.of(column))
        return product.kernel.value(product.w, Point(coords, column, width))

    def pack(self) -> None:
        """Copy weights that are given at run time to the stack, if they fit."""
        product, kernel, tile = self.product, self.product.kernel, self.tile
        code, dtype = kernel.code, kernel.dtype(product.w)
        strip = math.prod(product.taps) * self.depth * tile.lanes
        size = strip * tile.vectors
        if self.constant or not 0 < size * dtype.itemsize <= kernel.target.local_bytes // 4:
            return
        self._copy, self.strip = on_stack(code, "packed", dtype, size), strip
        whole, rest = divmod(self.columns, tile.lanes)
        with code.loops("tap", product.taps) as tap, code.loop("k", self.depth, unroll=1) as k:
            first = self._copy + flatten(tap, product.taps) * self.depth * tile.lanes
            if rest:
                last = first + self.offset(k, whole * tile.lanes)
                access.store(code, last, tile.lanes, literal(0, dtype, tile.lanes))
            for start, width in vector_pieces(self.columns, tile.lanes):
                access.store(
                    code, first + self.offset(k, start), width, self.given(tap, k, start, width)
                )
