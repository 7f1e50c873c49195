"""The loops of a contraction whose items first copy a block of rows to their stack."""

import math
from abc import ABC, abstractmethod

from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.cpu.integer_block import Block
from twinfer_accel.kernels.cpu.loops import between, run_of
from twinfer_accel.kernels.cpu.tiles import MAX_ROWS, Tile
from twinfer_accel.kernels.index import Index, ceil_div, unflatten
from twinfer_accel.kernels.scalars import SHORT
from twinfer_accel.kernels.target import Target

_BLOCK_BYTES = 16 * 1024
"""A block shares the first-level cache with a panel of weights."""
_ITEMS_PER_CORE = 8
_MIN_PRODUCTS = 2**16
"""Less work than this is not worth an item."""


def fits_a_block(terms: int, target: Target) -> bool:
    return terms > 0 and MAX_ROWS * terms * SHORT.itemsize + 2 * _BLOCK_BYTES <= target.local_bytes


class BlockWriter(ABC):
    """`centre` is what has been taken from each weight, so that it fits its instruction."""

    def __init__(self, product: Contraction, block: Block, tile: Tile, centre: int = 0) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        self.block, self.tile, self.centre = block, tile, centre
        self.panels = ceil_div(product.columns, tile.columns)

    @abstractmethod
    def _sum(self, panel: Index, top: Index, columns: int) -> str:
        """Names an array of a tile's sums. Rows past the block's end hold nothing of use."""

    @abstractmethod
    def _finish(
        self, batch: Index, row: Index, panel: Index, columns: int, sums: str, share: str
    ) -> None:
        """Store a row's sums. `share` adds what the centre of the weights contributes to it."""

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
