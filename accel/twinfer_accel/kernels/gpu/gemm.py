"""A contraction on a GPU: tiles in local memory, and a block of sums in each item's registers."""

import math
from dataclasses import dataclass

from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.index import Index, Point, ceil_div, unflatten
from twinfer_accel.kernels.scalars import c_type, literal, swizzle
from twinfer_accel.kernels.target import Target

_LANES = 4
_TERMS = 16
"""Terms staged in local memory at a time."""


@dataclass(frozen=True)
class Tile:
    """A group of `down` × `across` items, each with `rows` × 4 sums."""

    down: int
    across: int
    rows: int

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def height(self) -> int:
        return self.down * self.rows

    @property
    def width(self) -> int:
        return self.across * _LANES

    def fits(self, target: Target, itemsize: int) -> bool:
        staged = _TERMS * (self.height + 1 + self.width) * itemsize
        return self.threads <= target.max_group and staged <= target.local_bytes

    def cost(self, product: Contraction, target: Target) -> float:
        """Work for each term, with idle items counted until the device is full."""
        groups = ceil_div(product.rows, self.height) * ceil_div(product.columns, self.width)
        threads = max(groups * product.batches * self.threads, target.units * target.max_group // 2)
        staging = 8 * (self.height + self.width) / self.threads
        return threads * (self.rows * _LANES + 2 * (self.rows + _LANES) + staging)


_TILES = [
    Tile(down, across, rows)
    for down, across in ((16, 16), (32, 8), (16, 8), (32, 4), (8, 8), (4, 16), (4, 4), (1, 1))
    for rows in (8, 4, 2, 1)
]


def write(product: Contraction) -> None:
    code, target, dtype = product.kernel.code, product.kernel.target, product.dtype
    legal = (tile for tile in _TILES if tile.fits(target, dtype.itemsize))
    tile = min(legal, key=lambda tile: tile.cost(product, target))
    grid = (
        product.batches,
        ceil_div(product.rows, tile.height),
        ceil_div(product.columns, tile.width),
    )
    group, thread = code.work_group(math.prod(grid), tile.threads)
    batch, band, panel = unflatten(group, grid)
    down, across = unflatten(thread, (tile.down, tile.across))
    # One spare element in each line keeps the transposing stores off a single bank.
    lefts = code.local_array(dtype, _TERMS * (tile.height + 1))
    rights = code.local_array(dtype, _TERMS * tile.width)
    zeros = ", ".join([literal(0, dtype, _LANES)] * tile.rows)
    code.line(f"{c_type(dtype, _LANES)} sums[{tile.rows}] = {{{zeros}}};")
    stages = ceil_div(product.terms, _TERMS)
    if stages:
        with code.loop("stage", stages, unroll=1) as stage:
            stager = _Stager(product, tile, thread, batch, stage * _TERMS)
            stager.left(lefts, band * tile.height)
            stager.right(rights, panel, stages * _TERMS)
            code.barrier()
            with code.loop("k", _TERMS, unroll=_TERMS) as k:
                b = code.let(
                    dtype, _LANES, code.load(rights + k * tile.width + across * _LANES, _LANES)
                )
                for line in range(tile.rows):
                    a = code.load(lefts + k * (tile.height + 1) + down * tile.rows + line, 1)
                    code.accumulate(f"sums[{line}]", splat(a, dtype, _LANES), b, dtype)
            code.barrier()
    width = math.gcd(product.columns, _LANES)
    with code.loop("r", tile.rows, unroll=tile.rows) as r:
        row = band * tile.height + down * tile.rows + r
        for first in range(0, _LANES, width):
            column = panel * tile.width + across * _LANES + first
            with code.when(row.within(0, product.rows) + column.within(0, product.columns)):
                total = code.let(dtype, width, f"sums[{r}]{swizzle(first, width)}")
                at = code.variable("column", column, product.columns)
                product.finish(batch, code.index("row", row, product.rows), at, width, total)


@dataclass(frozen=True)
class _Stager:
    """Copies one stage of both factors to local memory, with zeros where a tile overhangs."""

    product: Contraction
    tile: Tile
    thread: Index
    batch: Index
    first_term: Index

    def left(self, shared: Address, first_row: Index) -> None:
        product, kernel, tile = self.product, self.product.kernel, self.tile
        code, dtype, width = kernel.code, product.dtype, math.gcd(product.depth, _LANES)
        count = tile.height * _TERMS // width
        rounds = ceil_div(count, tile.threads)
        with code.loop("round", rounds, unroll=min(rounds, 4)) as number:
            job = number * tile.threads + self.thread
            with code.when(job.within(0, count)):
                line, vector = divmod(job, _TERMS // width)
                row, term = first_row + line, self.first_term + vector * width
                value = code.let(dtype, width, literal(0, dtype, width))
                with code.when(row.within(0, product.rows) + term.within(0, product.terms)):
                    tap, k = self._split(term)
                    lane = code.variable("k", k, product.depth)
                    at = code.index("row", row, product.rows)
                    coords, guards = product.left(self.batch, at, tap, Index.of(lane))
                    with code.when(product.uses_tap(self.batch, tap) + guards):
                        loaded = kernel.value(product.x, Point(coords, lane, width))
                        code.line(f"{value} = {kernel.factor(0, loaded, width)};")
                for i in range(width):
                    place = shared + (vector * width + i) * (tile.height + 1) + line
                    code.store(place, 1, value + swizzle(i, 1) * (width > 1))

    def right(self, shared: Address, panel: Index, padded_terms: int) -> None:
        product, kernel, tile = self.product, self.product.kernel, self.tile
        code = kernel.code
        packed = product.packed(self.batch, panel, tile.width, padded_terms)
        width = _LANES if packed else math.gcd(product.columns, _LANES)
        count = tile.width * _TERMS // width
        rounds = ceil_div(count, tile.threads)
        with code.loop("round", rounds, unroll=min(rounds, 4)) as number:
            job = number * tile.threads + self.thread
            with code.when(job.within(0, count)):
                if packed:
                    loaded = code.load(packed + self.first_term * tile.width + job * width, width)
                    value = kernel.factor(1, loaded, width)
                else:
                    line, vector = divmod(job, tile.width // width)
                    column = panel * tile.width + vector * width
                    value = self._weights(self.first_term + line, column, width)
                code.store(shared + job * width, width, value)

    def _weights(self, term: Index, column: Index, width: int) -> str:
        product, code = self.product, self.product.kernel.code
        value = code.let(product.dtype, width, literal(0, product.dtype, width))
        with code.when(term.within(0, product.terms) + column.within(0, product.columns)):
            lane = code.variable("column", column, product.columns)
            coords = product.right(self.batch, *self._split(term), Index.of(lane))
            loaded = product.kernel.value(product.w, Point(coords, lane, width))
            code.line(f"{value} = {product.kernel.factor(1, loaded, width)};")
        return value

    def _split(self, term: Index) -> tuple[tuple[Index, ...], Index]:
        product = self.product
        known = product.kernel.code.index("term", term, product.terms)
        *tap, k = unflatten(known, (*product.taps, product.depth))
        return tuple(tap), k
