"""Brings the factors of a contraction to local memory, a stage at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.gpu import depthwise, ptx
from twinfer_accel.kernels.gpu.multipliers import Multiplier
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.gpu.vectors import WIDEST
from twinfer_accel.kernels.index import Coords, Index, Point, ceil_div, unflatten
from twinfer_accel.kernels.scalars import c_type, in_registers, literal

_UNROLLED = 16


class Stager(ABC):
    """One factor's part of a buffer: `lines` of `chunks`, dealt out to the group's items.

    `fetch` starts the loads and `deposit` ends them, so that products run in between.
    """

    def __init__(
        self, multiplier: Multiplier, lines: int, chunks: int, start: int, pitch: int
    ) -> None:
        self.multiplier, self.layout = multiplier, multiplier.layout
        self.product, self.kernel, self.code = (
            multiplier.product,
            multiplier.kernel,
            multiplier.code,
        )
        self._jobs, self._chunks, self._start, self._pitch = lines * chunks, chunks, start, pitch
        self._rounds = ceil_div(self._jobs, self.layout.threads)
        self._held = self.code.name("held")
        self.is_async = False

    def declare(self) -> None:
        if not self.is_async:
            self.code.line(f"{c_type(self.multiplier.word, LANES)} {self._held}[{self._rounds}];")

    def fetch(self, stage: Index, buffer: Index) -> None:
        with self._each(buffer) as (number, line, chunk, place):
            if self.is_async:
                address, guards = self._address(stage, line, chunk)
                wanted = " & ".join(f"({test})" for test in guards) or "true"
                self.code.line(f"start_copy((__local uint4 *)&{place}, {address}, {wanted});")
            else:
                self.code.line(f"{self._held}[{number}] = {self._chunk(stage, line, chunk)};")

    def deposit(self, buffer: Index) -> None:
        if not self.is_async:
            with self._each(buffer) as (number, _, _, place):
                self.code.line(f"{place} = {self._held}[{number}];")

    @contextmanager
    def _each(self, buffer: Index) -> Iterator[tuple[Index, Index, Index, str]]:
        with self.code.loop("round", self._rounds, unroll=_UNROLLED) as number:
            job = number * self.layout.threads + self.multiplier.thread
            with self.code.when(job.within(0, self._jobs)):
                line, chunk = divmod(job, self._chunks)
                at = buffer + self._start + line * self._pitch + chunk
                yield number, line, chunk, f"{self.multiplier.pool}[{at}]"

    def _address(self, stage: Index, line: Index, chunk: Index) -> tuple[Address, list[str]]:
        """If `is_async`, where a chunk lies, and the conditions without which it is zero."""
        raise NotImplementedError

    @abstractmethod
    def _chunk(self, stage: Index, line: Index, chunk: Index) -> str: ...

    def _term(self, term: Index) -> tuple[Coords, Index, list[str]]:
        product = self.product
        known = self.code.index("term", term, product.terms)
        *tap, k = unflatten(known, (*product.taps, product.depth))
        return tuple(tap), k, term.within(0, product.terms)

    def _assembled(self, slot: int, pieces: Iterator[tuple[Point, list[str]]], blank: int) -> str:
        """A chunk from narrower vectors, each of which is `blank` unless its conditions hold."""
        kernel, code, multiplier, values = self.kernel, self.code, self.multiplier, []
        dtype, tensor = in_registers(multiplier.element), kernel.anchor.sources[slot]
        for point, guards in pieces:
            values.append(code.let(dtype, point.width, literal(blank, dtype, point.width)))
            with code.when(guards):
                address = None if slot else self.product.left_address(point.coords)
                value = (
                    kernel.load(address, point)
                    if address
                    else depthwise.value(kernel, tensor, point)
                )
                code.line(f"{values[-1]} = {multiplier.term(slot, value, point.width)};")
        return multiplier.chunk(splat(", ".join(values), dtype, self.layout.problem.chunk))


class LeftStager(Stager):
    def __init__(self, multiplier: Multiplier, batch: Index, band: Index) -> None:
        layout = multiplier.layout
        super().__init__(multiplier, layout.tile.height, layout.left_chunks, 0, layout.left_pitch)
        self._batch, self._first_row = batch, band * layout.tile.height
        self.is_async = layout.problem.copies_async

    def _pieces(self, stage: Index, line: Index, chunk: Index) -> Iterator[tuple[Point, list[str]]]:
        """A row past the last repeats it, and its sums are dropped."""
        product, code, size = self.product, self.code, self.layout.problem.chunk
        row, last = self._first_row + line, product.rows - 1
        row = code.index("row", f"min({row}, {last})" if row.high > last else row, product.rows)
        width = math.gcd(product.depth, size)
        for first in range(0, size, width):
            tap, k, guards = self._term(stage * self.layout.tile.depth + chunk * size + first)
            lane = code.variable("k", k, product.depth)
            coords, inside = product.left(self._batch, row, tap, Index.of(lane))
            yield Point(coords, lane, width), guards + product.uses_tap(self._batch, tap) + inside

    def _address(self, stage: Index, line: Index, chunk: Index) -> tuple[Address, list[str]]:
        ((point, guards),) = self._pieces(stage, line, chunk)
        address = self.product.left_address(point.coords)
        assert address is not None
        return address, guards

    def _chunk(self, stage: Index, line: Index, chunk: Index) -> str:
        return self._assembled(0, self._pieces(stage, line, chunk), self.multiplier.padding)


class _RightStager(Stager):
    def __init__(self, multiplier: Multiplier) -> None:
        layout = multiplier.layout
        sizes = (layout.right_lines, layout.right_chunks, layout.right_start, layout.right_pitch)
        super().__init__(multiplier, *sizes)


class PackedStager(_RightStager):
    """Constant weights, packed in the order of reading."""

    def __init__(self, multiplier: Multiplier, batch: Index, panel: Index) -> None:
        super().__init__(multiplier)
        layout, tile, product = self.layout, self.layout.tile, self.product
        stages, panels = layout.stages * tile.splits, layout.grid[2]
        table = self.kernel.table(
            "panels", lambda: multiplier.arranged(product.panels(tile.width, stages * tile.depth))
        )
        self._size = tile.width // layout.right_chunks
        first_stage = (product.matrix(batch) * panels + panel) * stages
        self._panel = table + first_stage * self._jobs * self._size
        is_final = table.dtype in (multiplier.word, multiplier.element)
        is_chunk = is_final and self._size * table.dtype.itemsize == WIDEST
        self.is_async = is_chunk and ptx.ASYNC_COPY in self.kernel.target.features

    def _address(self, stage: Index, line: Index, chunk: Index) -> tuple[Address, list[str]]:
        return self._panel + (stage * self._jobs + line * self._chunks + chunk) * self._size, []

    def _chunk(self, stage: Index, line: Index, chunk: Index) -> str:
        address, multiplier = self._address(stage, line, chunk)[0], self.multiplier
        value = access.load(self.code, address, self._size)
        if address.dtype == multiplier.word:
            return value
        return multiplier.chunk(multiplier.term(1, value, self._size))


class RunTimeStager(_RightStager):
    """A right factor that is computed, as in attention."""

    def __init__(self, multiplier: Multiplier, batch: Index, panel: Index) -> None:
        super().__init__(multiplier)
        self._batch, self._first_column = batch, panel * self.layout.tile.width

    def _pieces(self, stage: Index, line: Index, chunk: Index) -> Iterator[tuple[Point, list[str]]]:
        product, size = self.product, self.layout.problem.chunk
        tap, k, guards = self._term(stage * self.layout.tile.depth + line)
        width = math.gcd(product.columns, size)
        for first in range(0, size, width):
            column = self._first_column + chunk * size + first
            lane = self.code.variable("column", column, product.columns)
            coords = product.right(self._batch, tap, k, Index.of(lane))
            yield Point(coords, lane, width), guards + column.within(0, product.columns)

    def _chunk(self, stage: Index, line: Index, chunk: Index) -> str:
        return self._assembled(1, self._pieces(stage, line, chunk), 0)
