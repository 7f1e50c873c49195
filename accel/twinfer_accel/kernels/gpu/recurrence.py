"""A loop on a GPU: a group takes one row, and keeps its values in the workspace."""

from collections.abc import Callable

from twinfer.graph.types import DType
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point, Variable, ceil_div
from twinfer_accel.kernels.recurrence import Loop, Product

_LARGEST_GROUP, _WARP = 512, 32


class GpuLoop(Loop):
    rows = 1

    def __init__(self, kernel: Fused) -> None:
        super().__init__(kernel)
        widest = max(x.shape[1] for x in self.types[len(kernel.anchor.sources) :])
        size = min(ceil_div(widest, _WARP) * _WARP, _LARGEST_GROUP, kernel.target.max_group)
        self.first, self._thread = self.code.work_group(self.batch, size)

    def array(self, dtype: DType, columns: int) -> Address:
        return self.code.workspace(dtype, self.batch * columns) + self.first * columns

    def each(self, columns: int, visit: Callable[[Point], None]) -> None:
        at, step = self.code.name("i"), self.code.group_size
        with self.code.block(f"for (int {at} = {self._thread}; {at} < {columns}; {at} += {step})"):
            visit(Point((Index(), Index.of(Variable(at, max(columns, 1))))))

    def multiply(self, product: Product, time: Index) -> None:
        def column(point: Point) -> None:
            self.tile(product, [Index()], point.coords[1], [(0, 1)], unroll=16)

        self.each(product.columns, column)

    def wait(self) -> None:
        self.code.line("barrier(CLK_GLOBAL_MEM_FENCE);")
