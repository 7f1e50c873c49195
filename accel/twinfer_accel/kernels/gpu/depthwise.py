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
from twinfer_accel.kernels.windows import depthwise_weights, inside, is_depthwise, with_bias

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


def _reaches(window: ops.Window, axis: int, pixels: int) -> dict[int, list[tuple[int, int]]]:
    """For each input under a run of pixels, the pixels and taps that use it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in itertools.product(range(pixels), range(window.kernel[axis])):
        reach = pixel * window.strides[axis] + tap * window.dilations[axis] - window.pads[axis][0]
        uses.setdefault(reach, []).append((pixel, tap))
    return dict(sorted(uses.items()))


def _ranked_patches(kernel: Fused, window: ops.Window) -> list[Patch]:
    images, height, width, channels = kernel.shape(kernel.anchor.destinations[0])
    taps, target = math.prod(window.kernel), kernel.target

    def cost(patch: Patch) -> float:
        """Neighbours share their loads, so a large patch is cheaper until items run short."""
        items = images * ceil_div(height, patch.rows) * ceil_div(width, patch.columns)
        items *= channels // patch.lanes
        loads = len(_reaches(window, 0, patch.rows)) * len(_reaches(window, 1, patch.columns))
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
    op, code, x = kernel.anchor.op, kernel.code, kernel.anchor.sources[0]
    assert isinstance(op, ops.Conv)
    window, y = op.window, kernel.anchor.destinations[0]
    patches = _ranked_patches(kernel, window)
    patch = code.choose(key_of(kernel, "depthwise"), lambda: patches, {p: p for p in patches}.get)
    images, height, width, channels = kernel.shape(y)
    down, across = ceil_div(height, patch.rows), ceil_div(width, patch.columns)
    grid = (images, down, across, channels // patch.lanes)
    code.may_alias = False
    item = unflatten(code.work_item(math.prod(grid), patch.group), grid)
    image, top, left, vector = (code.index("at", at, extent) for at, extent in zip(item, grid))
    top, left = top * patch.rows, left * patch.columns
    lane = code.variable("c", vector * patch.lanes, channels)
    channel, point = Index.of(lane), Point((), lane, patch.lanes)
    m, sums, pixels = kernel.math(y, point), code.name("sums"), patch.rows * patch.columns
    code.line(f"{c_type(m.dtype, m.width)} {sums}[] = {{{', '.join([m.number(0)] * pixels)}}};")
    weights = {
        tap: depthwise_weights(kernel, tuple(map(Index.of, tap)), channel, point)
        for tap in itertools.product(*map(range, window.kernel))
    }
    for (i, row_uses), (j, column_uses) in itertools.product(
        _reaches(window, 0, patch.rows).items(), _reaches(window, 1, patch.columns).items()
    ):
        pixel = (top * window.strides[0] + i, left * window.strides[1] + j)
        value = m.let(m.number(0))
        with code.when(inside(pixel, kernel.shape(x)[1:3])):
            loaded = kernel.value(x, point.at((image, *pixel, channel)))
            code.line(f"{value} = {kernel.factor(0, loaded, m.width)};")
        for (row, tap_row), (column, tap_column) in itertools.product(row_uses, column_uses):
            total = f"{sums}[{row * patch.columns + column}]"
            code.accumulate(total, value, weights[tap_row, tap_column], m.dtype)
    with code.loop("pixel", pixels, unroll=pixels) as number:
        below, beside = unflatten(number, (patch.rows, patch.columns))
        with code.when(inside((top + below, left + beside), (height, width))):
            where = code.index("row", top + below, height), code.index("x", left + beside, width)
            at = point.at((image, *where, channel))
            kernel.finish(at, with_bias(kernel, m.let(f"{sums}[{number}]"), channel, at, m.dtype))
