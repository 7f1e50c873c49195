"""Depthwise convolution on a GPU: an item takes a patch of pixels by one vector of channels."""

import itertools
import math
from typing import NamedTuple

from twinfer.graph import ops
from twinfer.graph.types import DataLayout
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu.keys import key_of
from twinfer_accel.kernels.index import Index, Point, ceil_div, unflatten
from twinfer_accel.kernels.scalars import c_type
from twinfer_accel.kernels.windows import (
    depthwise_weights,
    inside,
    is_depthwise,
    reaches,
    with_bias,
)

_MAX_TAPS = 49
_MAX_PRODUCTS = 200
"""A patch is written out in full, so this limits its code."""


class Patch(NamedTuple):
    rows: int
    columns: int
    lanes: int
    group: int


def applies(kernel: Fused) -> bool:
    op = kernel.anchor.op
    return (
        isinstance(op, ops.Conv)
        and is_depthwise(kernel)
        and op.layout is DataLayout.NHWC
        and len(op.window.kernel) == 2
        and math.prod(op.window.kernel) <= _MAX_TAPS
    )


def _ranked_patches(kernel: Fused, window: ops.Window) -> list[Patch]:
    images, height, width, channels = kernel.shape(kernel.anchor.destinations[0])
    taps, target = math.prod(window.kernel), kernel.target

    def cost(patch: Patch) -> float:
        """Neighbours share their loads, so a large patch is cheaper until items run short."""
        items = images * ceil_div(height, patch.rows) * ceil_div(width, patch.columns)
        items *= channels // patch.lanes
        loads = len(reaches(window, 0, patch.rows)) * len(reaches(window, 1, patch.columns))
        pixels = patch.rows * patch.columns
        work = (loads + taps) * (6 + patch.lanes) + pixels * patch.lanes * (taps + 6) + 40
        crowding = 1 + (pixels + taps) * patch.lanes / 200 + abs(patch.group - 128) / 2000
        return (items * crowding + 384 * target.units) * work

    patches = [
        Patch(rows, columns, lanes, group)
        for rows, columns in itertools.product((1, 2, 4, 7), repeat=2)
        if rows <= height and columns <= width and rows * columns * taps <= _MAX_PRODUCTS
        for lanes in {math.gcd(channels, widest) for widest in (2, 4, 8)}
        for group in {min(size, target.max_group) for size in (64, 128, 256)}
    ]
    return sorted(patches, key=lambda patch: (cost(patch), patch))


def write(kernel: Fused) -> None:
    op, code = kernel.anchor.op, kernel.code
    assert isinstance(op, ops.Conv)
    patches = _ranked_patches(kernel, op.window)
    legal: dict[tuple[int, ...], Patch] = {patch: patch for patch in patches}
    patch = code.choose(key_of(kernel, "depthwise"), lambda: patches, legal.get)
    images, height, width, channels = kernel.shape(kernel.anchor.destinations[0])
    down, across = ceil_div(height, patch.rows), ceil_div(width, patch.columns)
    grid = (images, down, across, channels // patch.lanes)
    code.may_alias = False
    item = unflatten(code.work_item(math.prod(grid), patch.group), grid)
    image, top, left, vector = (code.index("at", at, extent) for at, extent in zip(item, grid))
    top, left = top * patch.rows, left * patch.columns
    lane = code.variable("c", vector * patch.lanes, channels)
    corner = Point((image, top, left, Index.of(lane)), lane, patch.lanes)
    sums, pixels = _sums(kernel, corner, patch.rows, patch.columns), patch.rows * patch.columns
    with code.loop("pixel", pixels, unroll=pixels) as number:
        below, beside = unflatten(number, (patch.rows, patch.columns))
        with code.when(inside((top + below, left + beside), (height, width))):
            where = code.index("row", top + below, height), code.index("x", left + beside, width)
            at = corner.at((image, *where, Index.of(lane)))
            kernel.finish(at, _biased(kernel, at, f"{sums}[{number}]"))


def value(kernel: Fused, tensor: int, point: Point) -> str:
    """As `kernel.value`, but a merged convolution starts all its loads before it uses any."""
    inner = kernel.merged(tensor)
    if inner is None or not applies(inner):
        return kernel.value(tensor, point)
    return inner.result(tensor, point, _biased(inner, point, f"{_sums(inner, point, 1, 1)}[0]"))


def _biased(kernel: Fused, point: Point, total: str) -> str:
    m = kernel.math(kernel.anchor.destinations[0], point)
    return with_bias(kernel, m.let(total), point.coords[-1], point, m.dtype)


def _sums(kernel: Fused, corner: Point, rows: int, columns: int) -> str:
    """Name the array of a patch's sums. Each input is loaded once."""
    op, code, x = kernel.anchor.op, kernel.code, kernel.anchor.sources[0]
    assert isinstance(op, ops.Conv)
    window, (image, top, left, channel) = op.window, corner.coords
    m, sums = kernel.math(kernel.anchor.destinations[0], corner), code.name("sums")
    zeros = ", ".join([m.number(0)] * rows * columns)
    code.line(f"{c_type(m.dtype, m.width)} {sums}[] = {{{zeros}}};")
    weights = {
        tap: depthwise_weights(kernel, tuple(map(Index.of, tap)), channel, corner)
        for tap in itertools.product(*map(range, window.kernel))
    }
    for (i, row_uses), (j, column_uses) in itertools.product(
        reaches(window, 0, rows).items(), reaches(window, 1, columns).items()
    ):
        pixel = (top * window.strides[0] + i, left * window.strides[1] + j)
        held = m.let(m.number(0))
        with code.when(inside(pixel, kernel.shape(x)[1:3])):
            loaded = kernel.value(x, corner.at((image, *pixel, channel)))
            code.line(f"{held} = {kernel.factor(0, loaded, m.width)};")
        for (row, tap_row), (column, tap_column) in itertools.product(row_uses, column_uses):
            total = f"{sums}[{row * columns + column}]"
            code.accumulate(total, held, weights[tap_row, tap_column], m.dtype)
    return sums
