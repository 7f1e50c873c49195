"""Attention whose scores are too many to store, on any GPU. An item takes one query.

It works each score out three times: for the peak, for the total and for the weight. So separate
steps are faster, and are used while there is room for their scores.
"""

import math
from collections.abc import Callable

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer_accel.kernels.anchors import AnchoredPolicy
from twinfer_accel.kernels.cpu.masks import broadcast_to
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import folds
from twinfer_accel.kernels.gpu.attention.blocks import Sizes
from twinfer_accel.kernels.gpu.attention.one_query import member, sizes_of
from twinfer_accel.kernels.gpu.tiles import LANES
from twinfer_accel.kernels.index import Coords, Index, Point, unflatten
from twinfer_accel.kernels.rows import across_lanes
from twinfer_accel.kernels.scalars import FLOAT, c_type
from twinfer_accel.kernels.target import Target

STORED_SCORES = 2**22
"""The most for each multiprocessor. A GPU's memory grows with their number."""
_LARGEST_HEAD, _GROUP = 256, 64


def suits(sizes: Sizes, target: Target) -> bool:
    is_long = sizes.batches * sizes.queries * sizes.keys > STORED_SCORES * target.units
    return is_long and all(0 < n <= _LARGEST_HEAD for n in (sizes.depth, sizes.columns))


def applies(kernel: Fused) -> bool:
    """To a kernel of attention."""
    policy = kernel.group.policy
    assert isinstance(policy, AnchoredPolicy)
    return suits(sizes_of(kernel), kernel.target) and not policy.is_on_tensor_cores(kernel.anchor)


class LongAttention:
    """The anchor is the product with the values."""

    def __init__(self, kernel: Fused) -> None:
        self._kernel, self._code, self._sizes = kernel, kernel.code, sizes_of(kernel)
        self._first, self._softmax = member(kernel, ops.MatMul), member(kernel, ops.Softmax)
        items = self._sizes.batches, self._sizes.queries
        self._head, self._row = unflatten(self._code.work_item(math.prod(items), _GROUP), items)

    def write(self) -> None:
        kernel, code, anchor = self._kernel, self._code, self._kernel.anchor
        m, depth, columns = Math(code, FLOAT, 1), self._sizes.depth, self._sizes.columns
        query, sums = self._zeros("query", depth), self._zeros("sums", columns)

        def read_query(vector: Index, at: Point) -> None:
            value = self._factor(self._first, 0, at.at((self._row, *at.coords)))
            code.line(f"{query}[{vector}] = {value};")

        self._along(depth, read_query)
        peak, total = m.let("-INFINITY"), m.let("0.0f")
        with code.loop("key", self._sizes.keys, unroll=1) as key:
            # The peak passes over a NaN, which still reaches every result through the total.
            code.line(f"{peak} = fmax({peak}, {self._logit(query, key)});")
        with code.loop("key", self._sizes.keys, unroll=1) as key:
            code.line(f"{total} += exp({self._logit(query, key)} - {peak});")
        with code.loop("key", self._sizes.keys, unroll=1) as key:
            share = m.let(f"exp({self._logit(query, key)} - {peak}) / {total}")
            weight = self._mapped(self._softmax, share, anchor.sources[0], key)

            def add(vector: Index, at: Point) -> None:
                value = self._factor(anchor, 1, at.at((key, *at.coords)))
                spread = f"({c_type(FLOAT, at.width)})({weight})"
                code.accumulate(f"{sums}[{vector}]", spread, value, FLOAT)

            self._along(columns, add)

        def finish(vector: Index, at: Point) -> None:
            place = at.at(self._in_head(anchor.destinations[0], self._row, *at.coords))
            kernel.finish(place, code.let(FLOAT, at.width, f"{sums}[{vector}]"))

        self._along(columns, finish)

    def _logit(self, query: str, key: Index) -> str:
        m = Math(self._code, FLOAT, math.gcd(self._sizes.depth, LANES))
        total = m.let(m.number(0))

        def add(vector: Index, at: Point) -> None:
            value = self._factor(self._first, 1, at.at((*at.coords, key)))
            self._code.accumulate(total, f"{query}[{vector}]", value, FLOAT)

        self._along(self._sizes.depth, add)
        product = across_lanes(m, folds.plus, total)
        return self._mapped(self._first, product, self._softmax.sources[0], key)

    def _mapped(self, maker: KernelComponent, value: str, tensor: int, key: Index) -> str:
        """This query's element of `tensor`, which follows from `value`, the result of `maker`."""
        informed = self._kernel.knowing(maker.destinations[0], value)
        return informed.value(tensor, Point(self._in_head(tensor, self._row, key)))

    def _factor(self, product: KernelComponent, slot: int, at: Point) -> str:
        """Elements of this head's matrix in a factor, which may broadcast."""
        tensor, coords = product.sources[slot], self._in_head(product.destinations[0], *at.coords)
        return self._kernel.value(tensor, at.at(broadcast_to(self._kernel, tensor, coords)))

    def _in_head(self, tensor: int, row: Index, column: Index) -> Coords:
        return (*unflatten(self._head, self._kernel.shape(tensor)[:-2]), row, column)

    def _zeros(self, stem: str, channels: int) -> str:
        name, width = self._code.name(stem), math.gcd(channels, LANES)
        self._code.line(f"{c_type(FLOAT, width)} {name}[{channels // width}];")
        self._along(channels, lambda vector, _: self._code.line(f"{name}[{vector}] = 0.0f;"))
        return name

    def _along(self, channels: int, visit: Callable[[Index, Point], None]) -> None:
        """Visit each vector of a head's channels, with its number."""
        width = math.gcd(channels, LANES)
        with self._code.loop("vector", channels // width) as vector:
            lane = self._code.variable("channel", vector * width, channels)
            visit(vector, Point((Index.of(lane),), lane, width))
