"""A depthwise convolution within a pointwise one: each row passes through a strip in the cache."""

import math

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.graph import ops
from twinfer_accel.kernels import access
from twinfer_accel.kernels.code import Address
from twinfer_accel.kernels.contraction import contraction_of
from twinfer_accel.kernels.cpu import depthwise
from twinfer_accel.kernels.cpu.gemm import TileWriter, Tiling
from twinfer_accel.kernels.cpu.panels import Panel
from twinfer_accel.kernels.cpu.tiles import choose_tile, on_stack, pointer
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, ceil_div, flatten, unflatten
from twinfer_accel.kernels.scalars import FLOAT, in_registers
from twinfer_accel.kernels.target import Target

_CACHED_BYTES = 256 * 1024
"""What counts as staying in a core's cache. It is fixed so that machines agree on a plan."""
_SHORTEST = 16
"""A shorter row would read the pointwise weights too often, and fewer rows share out badly."""


def merges(
    first: KernelComponent, second: KernelComponent, context: WorkloadContext, target: Target
) -> bool:
    """Whether the tensor between them would leave the cache, while a row and the weights stay."""
    assert isinstance(first.op, ops.Conv)
    between = context.types[second.sources[0]]
    *outer, width, channels = between.shape
    weights = context.types[second.sources[1]].size
    return (
        in_registers(between.dtype) == FLOAT
        and first.op.window.kernel[-1] <= depthwise.MAX_TAPS
        and math.prod(outer) >= _SHORTEST
        and width >= _SHORTEST
        and 4 * between.size >= _CACHED_BYTES
        and 4 * (width * channels + weights) <= min(_CACHED_BYTES, target.local_bytes)
    )


def applies(kernel: Fused) -> bool:
    return isinstance(kernel.anchor.op, ops.Conv) and bool(kernel.merged(kernel.anchor.sources[0]))


def write(kernel: Fused) -> None:
    """An item takes one output row."""
    code, product = kernel.code, contraction_of(kernel)
    inner, shape, dtype = kernel.merged(product.x), kernel.shape(product.x), kernel.dtype(product.x)
    assert inner is not None
    outer, width = shape[:-2], shape[-2]
    line = code.work_item(math.prod(outer))
    strip = on_stack(code, "strip", dtype, width * product.depth)

    def keep(point: Point, total: str) -> None:
        place = strip + flatten(point.coords[-2:], shape[-2:])
        access.store(code, place, point.width, inner.result(product.x, point, total))

    depthwise.write_row(inner, unflatten(line, outer), keep)
    tiling = Tiling(choose_tile(width, product.columns, kernel.target), 1, width)
    tile = tiling.tile
    panels = ceil_div(product.columns, tile.columns)
    coming, size = _next_input(inner, unflatten(line, outer))
    with code.loop("panel", panels, unroll=1) as panel:
        for columns, conditions in tile.panel_kinds(panel, product.columns):
            with code.when(conditions), code.loop("tile", tiling.count, unroll=1) as number:
                first = tiling.first_row(code, number)
                writer = TileWriter(
                    Panel(product, tile, Index(), panel, columns), line * width + first
                )
                if coming:
                    writer.ahead_step = ceil_div(size, panels * tiling.count * product.depth)
                    turn = panel * tiling.count + number
                    writer.ahead = coming + turn * (product.depth * writer.ahead_step)
                _multiply(writer, pointer(code, "a", strip + first * product.depth))


def _next_input(kernel: Fused, row: Coords) -> tuple[Address | None, int]:
    """Where the input lies that the next row adds to this one's, and how many elements it has."""
    op, x = kernel.anchor.op, kernel.anchor.sources[0]
    assert isinstance(op, ops.Conv)
    if len(row) != 2:
        return None, 0
    window = op.window
    below = row[1] * window.strides[0] + (window.spans[0] - window.pads[0][0])
    size = window.strides[0] * math.prod(kernel.shape(x)[2:])
    return kernel.address(x, (row[0], below, Index(), Index())), size


def _multiply(writer: TileWriter, start: Address) -> None:
    writer.multiply_from(lambda _: [start + r * writer.depth for r in range(writer.tile.rows)])
    writer.finish()
