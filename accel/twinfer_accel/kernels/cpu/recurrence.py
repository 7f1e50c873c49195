"""A loop on a CPU: an item takes a block of rows, whose values lie in the step's scratch.

With fewer blocks than cores, several items share a block. The first to arrive leads, and runs the
whole cell. Each of the others offers to multiply one share of every product, whose weights then
stay in its core's cache. The leader takes the shares that nobody has claimed, so an item only ever
waits for one that is running, and the sums are the same whoever makes them.
"""

import math
from collections.abc import Callable

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array, DType
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.cpu.loops import between, fitted, run_of
from twinfer_accel.kernels.cpu.team import LINE
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, ceil_div, vector_pieces
from twinfer_accel.kernels.recurrence import Loop, Product
from twinfer_accel.kernels.scalars import INT, c_type

_TILE_ROWS, _BLOCK_ROWS = 4, 16
_MOST_VECTORS = 8
"""Of one row's sums. That many keep the multipliers busy."""
_MOST_SHARES = 4
_LEAST_SHARE = 2**14
"""Fewer multiplications a trip than this take less time than handing them over."""
_ARRIVED, _DEPARTED, _POSTED, _SHARES = range(4)
"""A block's counters, a cache line apart. Each share has one, of the rounds claimed and done."""


class CpuLoop(Loop):
    def __init__(self, kernel: Fused) -> None:
        super().__init__(kernel)
        code, units = self.code, kernel.target.units
        products = [numbers[1] for op, numbers in self.op.cell if isinstance(op, ops.MatMul)]
        self._tile_rows = ceil_div(self.batch, ceil_div(self.batch, _TILE_ROWS))
        tiles = min(ceil_div(self.batch, units), _BLOCK_ROWS) // self._tile_rows
        self.rows = max(tiles, 1) * self._tile_rows
        self._blocks = ceil_div(self.batch, self.rows)
        terms = self.rows * max((self.types[number].size for number in products), default=0)
        self._shares = max(min(units // self._blocks, terms // _LEAST_SHARE, _MOST_SHARES), 1)
        self._block = code.work_item(self._blocks * self._shares) // self._shares
        # The last block may repeat rows of the one before, and stores the same values.
        last = self.batch - self.rows
        self.first = code.index("first", fitted(self._block * self.rows, last), last + 1)
        self._leads: list[str] = []
        """The conditions under which this item is its block's leader."""
        if self._shares > 1:
            code.helper("static void wait_for(__global int *counter, int count);")
            self._counters = self._scratch(INT, (_SHARES + self._shares) * LINE)
            self._role = code.index("role", self._count(_ARRIVED), self._shares)
            self._round, self._leads = code.let(INT, 1, "0"), [f"{self._role} == 0"]

    def write(self) -> None:
        super().write()
        if self._shares > 1:
            last = f"{self._count(_DEPARTED)} == {self._shares - 1}"
            with self.code.when([last]), self.code.loop("line", _SHARES + self._shares) as line:
                access.store(self.code, self._counters + line * LINE, 1, "0")

    def array(self, dtype: DType, columns: int) -> Address:
        return self._scratch(dtype, self.rows * columns)

    def each(self, columns: int, visit: Callable[[Point], None]) -> None:
        code, lanes = self.code, self.kernel.target.lanes
        vectors, tail = divmod(columns, lanes)
        with code.when(self._leads), code.loop("row", self.rows, unroll=1) as row:
            for start, count, width in (0, vectors, lanes), (vectors * lanes, tail, 1):
                if count:
                    with code.loop("vector", count, unroll=1) as vector:
                        lane = code.variable("i", vector * width + start, columns)
                        visit(Point((row, Index.of(lane)), lane, width))

    def wait(self) -> None:
        """Only a product is shared, and that waits by itself."""

    def multiply(self, product: Product, time: Index) -> None:
        if self._shares == 1:
            self._share(product, Index(), time)
            return
        code, now, posted = self.code, self._round, self._counter(Index.of(_POSTED))
        code.line(f"{now} += 2;")  # A share's counter is odd while it is claimed.
        code.line(f"if ({self._leads[0]}) __atomic_store_n({posted}, {now}, __ATOMIC_RELEASE);")
        code.line(f"else wait_for({posted}, {now});")
        stop = code.index("stop", f"{self._leads[0]} ? {self._shares} : {self._role + 1}", 2**8)
        with between(code, "share", self._role, stop, self._shares) as share:
            own = self._counter(share + _SHARES)
            is_free = f"__atomic_load_n({own}, __ATOMIC_ACQUIRE) == {now} - 2"
            with code.when([is_free, f"__sync_bool_compare_and_swap({own}, {now} - 2, {now} - 1)"]):
                self._share(product, share, time)
                code.line(f"__atomic_store_n({own}, {now}, __ATOMIC_RELEASE);")
        with code.when(self._leads), code.loop("share", self._shares) as share:
            code.line(f"wait_for({self._counter(share + _SHARES)}, {now});")

    def _share(self, product: Product, share: Index, time: Index) -> None:
        code, target = self.code, self.kernel.target
        width = min(_MOST_VECTORS, (target.registers - 4) // self._tile_rows) * target.lanes
        count, tail = divmod(product.columns, width)
        if count:
            first, stop = run_of(code, share, self._shares, count)
            with between(code, "turn", first, stop, count) as turn:
                # Every other trip goes backwards, and starts on weights that are still cached.
                at = f"({time}) & 1 ? {first + stop - turn - 1} : {turn}"
                self._panel(product, code.index("panel", at, count), width, width)
        if tail:
            with code.when(share.within(0, 1)):
                self._panel(product, Index.of(count), width, tail)

    def _panel(self, product: Product, panel: Index, pitch: int, width: int) -> None:
        kernel, weights = self.kernel, self.kernel.constant(product.weights)
        packed = None
        if weights is not None:
            table = kernel.table(("panels", product.weights), lambda: _panels(weights, pitch))

            def packed(term: Index) -> Address:
                return table + (panel * len(weights) + term) * pitch

        with self.code.loop("tile", self.rows // self._tile_rows, unroll=1) as tile:
            rows = [tile * self._tile_rows + row for row in range(self._tile_rows)]
            pieces = vector_pieces(width, kernel.target.lanes)
            self.tile(product, rows, panel * pitch, pieces, unroll=2, packed=packed)

    def _scratch(self, dtype: DType, count: int) -> Address:
        """An array of this block's, on cache lines of its own."""
        words, name = math.ceil(count * dtype.itemsize / 4 / LINE) * LINE, self.code.name("kept")
        start = f"{self.code.scratch(self._blocks * words)} + {self._block * words}"
        self.code.line(f"__global {c_type(dtype)} *{name} = (__global {c_type(dtype)} *)({start});")
        return Address(name, Index(), dtype)

    def _counter(self, line: Index) -> Address:
        return self._counters + line * LINE

    def _count(self, line: int) -> str:
        """How many items have come here before."""
        return f"__atomic_fetch_add({self._counter(Index.of(line))}, 1, __ATOMIC_ACQ_REL)"


def _panels(weights: Array, width: int) -> Array:
    """[terms, columns] as [panels, terms, width]."""
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % width)))
    return padded.reshape(len(weights), padded.shape[1] // width, width).swapaxes(0, 1)
