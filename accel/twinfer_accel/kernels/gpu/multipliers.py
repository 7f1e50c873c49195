"""The inner products of a GPU's contraction: from factors in local memory to sums in registers."""

from abc import ABC, abstractmethod

import numpy as np

from twinfer.graph.types import Array, DType
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address, splat
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.keys import result_types
from twinfer_accel.kernels.gpu.tiles import FRAGMENT, LANES, Layout
from twinfer_accel.kernels.index import Index, Variable, unflatten
from twinfer_accel.kernels.scalars import FLOAT, INT, c_type, literal, swizzle

WORD = np.dtype("uint32")


def as_narrow(weights: Array, dtype: DType) -> Array | None:
    """The same values in a 16-bit type, if they all are."""
    if weights.dtype.kind != "f":
        return None
    with np.errstate(over="ignore"):
        # The first few tell most weights apart.
        for part in weights.flat[:64], weights:
            narrow = part.astype(dtype)
            if not np.array_equal(narrow.astype(part.dtype), part):
                return None
    return narrow


def byte_offset(weights: Array) -> int | None:
    """What to take from all weights, and from zero, so that they fit signed bytes."""
    low, high = int(weights.min(initial=0)), int(weights.max(initial=0))
    return None if high - low > 255 else max(high - 127, 0) or min(low + 128, 0)


class Multiplier(ABC):
    """`pool` names the chunks in local memory, which are vectors of `word`."""

    word: DType = WORD
    element: DType
    """The type of the terms that a chunk holds."""
    slice: Index
    padding = 0
    """The left factor's value outside the input."""

    def __init__(self, product: Contraction, layout: Layout, thread: Index) -> None:
        self.product, self.kernel, self.code = product, product.kernel, product.kernel.code
        self.layout, self.tile, self.thread = layout, layout.tile, thread
        self.pool = self.code.local_array(self.word, layout.chunks, LANES)

    def _zeros(self, stem: str, dtype: DType, width: int, count: int) -> str:
        name = self.code.name(stem)
        self.code.line(f"{c_type(dtype, width)} {name}[{count}];")
        with self.code.loop("i", count, unroll=count) as i:
            self.code.line(f"{name}[{i}] = {literal(0, dtype, width)};")
        return name

    def term(self, slot: int, value: str, width: int) -> str:
        """A factor's values as they are staged."""
        return value

    @abstractmethod
    def chunk(self, terms: str) -> str:
        """A chunk from the vector of its terms."""

    @abstractmethod
    def arranged(self, panels: Array) -> Array:
        """Constant weights [..., terms, columns] as they lie in local memory."""

    @abstractmethod
    def multiply(self, buffer: Index) -> None:
        """Add the products of the stage that starts at chunk `buffer`."""

    @abstractmethod
    def deposit(self, sums: str, strip: Index, first_line: Index) -> None:
        """Write a strip's sums to the vectors `sums`, a line of the tile to each pitch."""

    def corrected(self, total: str, batch: Index, column: Variable, width: int) -> str:
        """The finished sums of some columns."""
        return total


class ItemMultiplier(Multiplier):
    """Each work-item multiplies on its own. Its rows and vectors interleave with the others'."""

    def __init__(self, product: Contraction, layout: Layout, thread: Index) -> None:
        super().__init__(product, layout, thread)
        tile, code = self.tile, self.code
        # Neighbours share a read of one factor or the other, which local memory serves at once.
        pair = min(tile.down, 2)
        part, upper, across, lower = unflatten(
            thread, (tile.slices, tile.down // pair, tile.across, pair)
        )
        self.slice = code.index("slice", part, tile.slices)
        self.down = code.index("down", upper * pair + lower, tile.down)
        self.across = code.index("across", across, tile.across)
        self.vectors = tile.columns // LANES
        self.sums = self._zeros("sums", product.dtype, LANES, tile.rows * self.vectors)

    def multiply(self, buffer: Index) -> None:
        code, tile, layout = self.code, self.tile, self.layout
        steps, lefts = layout.left_chunks // tile.slices, code.name("lefts")
        with code.loop("step", steps, unroll=max(256 // (tile.rows * tile.columns), 1)) as step:
            chunk = self.slice * steps + step
            code.line(f"{c_type(self.word, LANES)} {lefts}[{tile.rows}];")
            with code.loop("r", tile.rows, unroll=tile.rows) as r:
                at = buffer + (r * tile.down + self.down) * layout.left_pitch + chunk
                code.line(f"{lefts}[{r}] = {self._left(f'{self.pool}[{at}]', r)};")
            for lane in range(LANES):
                line = buffer + layout.right_start + (chunk * LANES + lane) * layout.right_pitch
                with code.loop("v", self.vectors, unroll=self.vectors) as v:
                    at = line + v * tile.across + self.across
                    right = code.let(self.word, LANES, f"{self.pool}[{at}]")
                    with code.loop("r", tile.rows, unroll=tile.rows) as r:
                        total = f"{self.sums}[{r * self.vectors + v}]"
                        self._accumulate(total, f"{lefts}[{r}]{swizzle(lane, 1)}", right)

    def _left(self, chunk: str, row: Index) -> str:
        return chunk

    @abstractmethod
    def _accumulate(self, total: str, left: str, right: str) -> None: ...

    def total(self, row: Index, vector: Index) -> str:
        return f"{self.sums}[{row * self.vectors + vector}]"

    def deposit(self, sums: str, strip: Index, first_line: Index) -> None:
        with self.code.loop("v", self.vectors, unroll=self.vectors) as v:
            line = (first_line + self.down) * self.layout.sum_pitch
            at = line + v * self.tile.across + self.across
            self.code.line(f"{sums}[{at}] = {self.total(strip, v)};")


class Scalar(ItemMultiplier):
    """Portable OpenCL C, in the type of the sum."""

    def __init__(self, product: Contraction, layout: Layout, thread: Index) -> None:
        self.word = self.element = product.dtype
        super().__init__(product, layout, thread)

    def term(self, slot: int, value: str, width: int) -> str:
        return value if self.word.kind == "f" else self.kernel.factor(slot, value, width)

    def chunk(self, terms: str) -> str:
        return terms

    def arranged(self, panels: Array) -> Array:
        at_half = panels.dtype == FLOAT and self.kernel.narrow in result_types(self.kernel)
        narrow = as_narrow(panels, self.kernel.narrow) if at_half else None
        return panels if narrow is None or self.layout.problem.copies_async else narrow

    def _left(self, chunk: str, row: Index) -> str:
        return self.kernel.factor(0, chunk, LANES) if self.word.kind == "f" else chunk

    def _accumulate(self, total: str, left: str, right: str) -> None:
        self.code.accumulate(total, splat(left, self.word, LANES), right, self.word)


class Dot4(ItemMultiplier):
    """Four products of bytes at once. The zero points come out of the sum afterwards:

    Σ (x − z)·w = Σ x·(w − offset) + offset·Σ x − z·Σ w
    """

    def __init__(self, product: Contraction, layout: Layout, thread: Index) -> None:
        super().__init__(product, layout, thread)
        weights = product.weights
        assert weights is not None
        self._weights, self._offset = weights, byte_offset(weights) or 0
        self.element, self.padding = self.kernel.dtype(product.x), product.zero_point
        self._dot = f"dot4_{c_type(self.element)}"
        self.code.helper(ptx.DEFINITIONS[ptx.DOT4])
        self._row_sums = self._zeros("row_sums", INT, 1, self.tile.rows) if self._offset else ""

    def chunk(self, terms: str) -> str:
        return f"as_uint4({terms})"

    def arranged(self, panels: Array) -> Array:
        *outer, terms, columns = panels.shape
        bytes_ = (panels.astype(INT) - self._offset).astype(np.int8)
        words = bytes_.reshape(*outer, terms // 4, 4, columns).swapaxes(-1, -2)
        return np.ascontiguousarray(words).view(WORD)

    def _left(self, chunk: str, row: Index) -> str:
        words = self.code.let(WORD, LANES, chunk)
        for lane in range(LANES if self._offset else 0):
            total = f"{self._row_sums}[{row}]"
            self.code.line(f"{total} = {self._dot}({words}.s{lane}, 0x01010101, {total});")
        return words

    def _accumulate(self, total: str, left: str, right: str) -> None:
        lanes = (f"{self._dot}({left}, {right}.s{i}, {total}.s{i})" for i in range(LANES))
        self.code.line(f"{total} = (int4)({', '.join(lanes)});")

    def total(self, row: Index, vector: Index) -> str:
        rest = f" + (int4)({self._row_sums}[{row}]) * {self._offset}" * bool(self._offset)
        return super().total(row, vector) + rest

    def corrected(self, total: str, batch: Index, column: Variable, width: int) -> str:
        product = self.product
        if not product.zero_point:
            return total

        def corrections() -> Array:
            sums = product.matrices(self._weights).sum(axis=1, dtype=np.int64)
            return np.asarray(sums * product.zero_point).astype(INT)

        table: Address = self.kernel.table("corrections", corrections)
        at = table + product.matrix(batch) * product.columns + Index.of(column)
        return self.code.let(INT, width, f"{total} - {access.load(self.code, at, width)}")


class TensorCores(Multiplier):
    """A warp multiplies 16 × 16 halves by 16 × 8, with float sums spread over its lanes."""

    def __init__(self, product: Contraction, layout: Layout, thread: Index) -> None:
        super().__init__(product, layout, thread)
        tile, code, self.element = self.tile, self.code, self.kernel.narrow
        shape = (tile.slices, tile.down, tile.across, ptx.WARP)
        self.slice, self._down, self._across, self._lane = (
            code.index(stem, at, extent)
            for stem, at, extent in zip(
                ("slice", "down", "across", "lane"), unflatten(thread, shape), shape
            )
        )
        self._pairs = tile.columns // FRAGMENT
        self._sums = self._zeros("sums", FLOAT, LANES, layout.strips * self._pairs * 2)
        code.helper(ptx.DEFINITIONS[ptx.TENSOR_CORES])

    def chunk(self, terms: str) -> str:
        return access.narrowed(self.code, terms, self.element)

    def arranged(self, panels: Array) -> Array:
        return panels.astype(self.element)

    def multiply(self, buffer: Index) -> None:
        code, tile, layout = self.code, self.tile, self.layout
        steps, rights = tile.depth // tile.slices // FRAGMENT, code.name("rights")
        half, line = divmod(self._lane, FRAGMENT)
        with code.loop("step", steps, unroll=steps) as own:
            step = self.slice * steps + own
            code.line(f"uint4 {rights}[{self._pairs}];")
            with code.loop("pair", self._pairs, unroll=self._pairs) as pair:
                start = buffer + layout.right_start + (step * FRAGMENT + line) * layout.right_pitch
                chunk = start + (self._across * self._pairs + pair) * 2 + half
                code.line(f"{rights}[{pair}] = right_fragments({self.pool} + ({chunk}));")
            with code.loop("strip", layout.strips, unroll=layout.strips) as strip:
                row = (strip * tile.down + self._down) * FRAGMENT + line
                chunk = buffer + row * layout.left_pitch + step * 2 + half
                left = code.let(WORD, LANES, f"left_fragments({self.pool} + ({chunk}))")
                with code.loop("pair", self._pairs, unroll=self._pairs) as pair:
                    for i, part in enumerate(("lo", "hi")):
                        total = f"{self._sums}[{(strip * self._pairs + pair) * 2 + i}]"
                        right = f"{rights}[{pair}].{part}"
                        code.line(f"{total} = multiply_fragments({left}, {right}, {total});")

    def deposit(self, sums: str, strip: Index, first_line: Index) -> None:
        row, column = divmod(self._lane, 4)
        eights = self._pairs * 2
        with self.code.loop("eight", eights, unroll=eights) as eight:
            for i, part in enumerate(("lo", "hi")):
                line = first_line + self._down * FRAGMENT + row + 8 * i
                at = line * 2 * self.layout.sum_pitch + (self._across * eights + eight) * 4 + column
                total = f"{self._sums}[{strip * eights + eight}].{part}"
                self.code.line(f"((__local float2 *){sums})[{at}] = {total};")
