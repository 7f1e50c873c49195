"""Takes a group's sums to the epilogue, adding up those of slices and splits on the way.

Partial sums are always added in one order, so that every run gives the same bits.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.gpu.folds import is_last_to_arrive
from twinfer_accel.kernels.gpu.multipliers import ItemMultiplier, Multiplier
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.index import Coords, Index, Variable, ceil_div
from twinfer_accel.kernels.scalars import INT, c_type, swizzle

_UNROLLED = 8

_Taker = Callable[[Index, Index, str], None]
"""Takes the sums at a line and a vector of the tile."""


class Sums:
    def __init__(self, multiplier: Multiplier, number: Index, place: Coords) -> None:
        """`number` counts the tiles, and `place` is this one's batch, band and panel."""
        self._multiplier, self._number = multiplier, number
        self._product, self._code = multiplier.product, multiplier.code
        self._layout, self._tile = multiplier.layout, multiplier.tile
        self._batch, band, panel = place
        self._first_row, self._first_column = band * self._tile.height, panel * self._tile.width
        self._vectors = self._tile.width // LANES
        self._type = c_type(self._product.dtype, LANES)

    def write(self, split: Index) -> None:
        if self._tile.splits > 1:
            self._through_scratch(split)
        elif self._layout.exchanges:
            self._through_local_memory(self._finish)
        else:
            self._from_registers()

    def _from_registers(self) -> None:
        own, code, tile = self._multiplier, self._code, self._tile
        assert isinstance(own, ItemMultiplier)
        with code.loop("r", tile.rows, unroll=tile.rows) as r:
            line = r * tile.down + own.down
            with code.when(self._exists(line)), code.loop("v", own.vectors, own.vectors) as v:
                total = code.let(self._product.dtype, LANES, own.total(r, v))
                self._finish(line, v * tile.across + own.across, total)

    def _through_local_memory(self, take: _Taker) -> None:
        """As many strips at a time as fit where the factors were."""
        code, layout, tile = self._code, self._layout, self._tile
        fitting = range(1, layout.chunks // layout.strip + 1)
        strips = max(count for count in fitting if layout.strips % count == 0)
        passes, strip_lines = layout.strips // strips, tile.height // layout.strips
        lines, sums = strips * strip_lines, code.name("exchange")
        code.line(
            f"__local {self._type} *{sums} = (__local {self._type} *){self._multiplier.pool};"
        )
        # PoCL miscompiles a loop around these barriers.
        for part in map(Index.of, range(passes)):
            code.barrier()
            with code.loop("strip", strips, unroll=strips) as strip:
                first = self._multiplier.slice * lines + strip * strip_lines
                self._multiplier.deposit(sums, part * strips + strip, first)
            code.barrier()
            with self._each_vector(part * lines, lines) as (line, vector):
                take(part * lines + line, vector, self._of_slices(sums, lines, line, vector))

    def _of_slices(self, sums: str, lines: int, line: Index, vector: Index) -> str:
        pitch = self._layout.sum_pitch
        at = line * pitch + vector
        return self._added(self._tile.slices, lambda i: f"{sums}[{at + i * (lines * pitch)}]")

    def _through_scratch(self, split: Index) -> None:
        """Each group publishes its sums. The last to do so adds them all, and waits for none."""
        code, tile, thread = self._code, self._tile, self._multiplier.thread
        size, tiles = tile.height * self._vectors, self._layout.tiles
        arrivals = f"{code.scratch(tiles)} + ({self._number})"
        partial = (
            f"(__global uint4 *){code.workspace(INT, tiles * tile.splits * size * LANES).pointer}"
        )

        def place(split: Index, line: Index, vector: Index) -> str:
            start = (self._number * tile.splits + split) * size
            return f"{partial} + ({start + line * self._vectors + vector})"

        self._through_local_memory(
            lambda line, vector, total: code.line(
                f"*({place(split, line, vector)}) = as_uint4({total});"
            )
        )
        is_last = is_last_to_arrive(code, thread, arrivals, tile.splits)
        with code.when([is_last]), self._each_vector(Index(), tile.height) as (line, vector):
            total = self._added(
                tile.splits, lambda i: f"as_{self._type}(load_published({place(i, line, vector)}))"
            )
            self._finish(line, vector, total)

    @contextmanager
    def _each_vector(self, first_line: Index, lines: int) -> Iterator[tuple[Index, Index]]:
        """Neighbouring items take neighbouring vectors, so that their stores merge."""
        code, threads, jobs = self._code, self._layout.threads, lines * self._vectors
        with code.loop("round", ceil_div(jobs, threads), unroll=_UNROLLED) as number:
            job = number * threads + self._multiplier.thread
            line, vector = divmod(job, self._vectors)
            with code.when(job.within(0, jobs) + self._exists(first_line + line)):
                yield line, vector

    def _exists(self, line: Index) -> list[str]:
        return (self._first_row + line).within(0, self._product.rows)

    def _added(self, count: int, part: Callable[[Index], str]) -> str:
        total = self._code.let(self._product.dtype, LANES, part(Index()))
        if count > 1:
            with self._code.loop("other", count - 1, unroll=count - 1) as other:
                self._code.line(f"{total} += {part(other + 1)};")
        return total

    def _finish(self, line: Index, vector: Index, total: str) -> None:
        product, code = self._product, self._code
        row = code.index("row", self._first_row + line, product.rows)
        for at, width, part in each_piece(product, self._first_column + vector * LANES, total):
            part = self._multiplier.corrected(part, self._batch, at, width)
            product.finish(self._batch, row, at, width, part)


def each_piece(
    product: Contraction, start: Index, total: str, lanes: int = LANES
) -> Iterator[tuple[Variable, int, str]]:
    """Cut a vector of sums so that each piece lies wholly inside the columns, or is skipped."""
    code, width = product.kernel.code, math.gcd(product.columns, lanes)
    for first in range(0, lanes, width):
        column = start + first
        with code.when(column.within(0, product.columns)):
            at = code.variable("column", column, product.columns)
            yield at, width, code.let(product.dtype, width, total + swizzle(first, width))
