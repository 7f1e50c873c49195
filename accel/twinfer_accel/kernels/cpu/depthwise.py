"""Depthwise convolution on a CPU: a run of pixels by one vector of channels."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import DataLayout
from twinfer_accel.kernels.cpu import x86
from twinfer_accel.kernels.cpu.loops import fitted
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, ceil_div, unflatten, vector_pieces
from twinfer_accel.kernels.scalars import c_type
from twinfer_accel.kernels.windows import (
    depthwise_weights,
    inside,
    is_depthwise,
    under_tap,
    with_bias,
)

Finish: TypeAlias = Callable[[Point, str], None]

MAX_TAPS = 9
"""A longer row of weights would not stay in registers."""


def applies(kernel: Fused) -> bool:
    op = kernel.anchor.op
    return (
        isinstance(op, ops.Conv)
        and is_depthwise(kernel)
        and op.layout is DataLayout.NHWC
        and op.window.kernel[-1] <= MAX_TAPS
    )


def _run_length(width: int, window: ops.Window, registers: int) -> int:
    """Neighbours share their loads, so a long run is cheaper, unless it overhangs the row."""
    taps, stride = window.kernel[-1], window.strides[-1]

    def cost(run: int) -> float:
        loads = min(run * taps, (run - 1) * stride + window.spans[-1]) + taps
        return ceil_div(width, run) * (max(run * taps, loads, 4 * taps) + loads / 4)

    return min(range(1, min(width, 8, max(registers - taps - 2, 1)) + 1), key=cost)


def write(kernel: Fused) -> None:
    """An item takes one output row."""
    outer = kernel.shape(kernel.anchor.destinations[0])[:-2]
    write_row(kernel, unflatten(kernel.code.work_item(math.prod(outer)), outer), kernel.finish)


def write_row(kernel: Fused, row: Coords, finish: Finish) -> None:
    """The last run and vector move back to fit."""
    op, code = kernel.anchor.op, kernel.code
    assert isinstance(op, ops.Conv)
    *_, width, channels = kernel.shape(kernel.anchor.destinations[0])
    lanes = vector_pieces(channels, kernel.target.lanes)[0][1]
    run = _run_length(width, op.window, kernel.target.registers)
    with code.loop("run", ceil_div(width, run), unroll=1) as number:
        first = code.index("column", fitted(number * run, width - run), width - run + 1)
        with code.loop("vector", ceil_div(channels, lanes), unroll=1) as vector:
            channel = code.variable("c", fitted(vector * lanes, channels - lanes), channels)
            point = Point((*row, first, Index.of(channel)), channel, lanes)
            _write_run(kernel, op, point, run, finish)


def _accumulate(kernel: Fused, m: Math, total: str, value: str, weight: str) -> None:
    x, w = map(kernel.dtype, kernel.anchor.sources[:2])
    are_shorts = x.itemsize == 1 and np.can_cast(w, np.int16)
    if are_shorts and m.width >= 8 and x86.is_available(kernel.target):
        x86.accumulate_shorts(m.code, total, value, weight, m.width)
    else:
        m.code.accumulate(total, value, weight, m.dtype)


def _write_run(kernel: Fused, op: ops.Conv, point: Point, run: int, finish: Finish) -> None:
    code, window, x = kernel.code, op.window, kernel.anchor.sources[0]
    image, *leading, first, channel = point.coords
    *heights, width = kernel.shape(x)[1:-1]
    m, sums = kernel.math(kernel.anchor.destinations[0], point), code.name("sum")
    code.line(f"{c_type(m.dtype, m.width)} {sums}[{run}] = {{{', '.join([m.number(0)] * run)}}};")
    with code.loops("tap", window.kernel[:-1]) as tap:
        above: Coords = under_tap(window, leading, tap)
        with code.when(inside(above, heights)):
            taps = range(window.kernel[-1])
            weights = [depthwise_weights(kernel, (*tap, Index.of(t)), channel, point) for t in taps]
            uses: dict[int, list[tuple[int, int]]] = {}
            for pixel in range(run):
                for t in taps:
                    reach = pixel * window.strides[-1] + t * window.dilations[-1]
                    uses.setdefault(reach, []).append((pixel, t))
            for reach in sorted(uses):
                column = first * window.strides[-1] + (reach - window.pads[-1][0])
                with code.when(column.within(0, width)):
                    value = kernel.value(x, point.at((image, *above, column, channel)))
                    value = kernel.factor(0, value, m.width)
                    for pixel, t in uses[reach]:
                        _accumulate(kernel, m, f"{sums}[{pixel}]", value, weights[t])
    with code.loop("pixel", run, unroll=run) as pixel_index:
        at = point.at((image, *leading, first + pixel_index, channel))
        finish(at, with_bias(kernel, m.let(f"{sums}[{pixel_index}]"), channel, at, m.dtype))


def is_transposed(kernel: Fused) -> bool:
    """Whether the anchor is a depthwise transposed convolution, with the channels last."""
    op = kernel.anchor.op
    return (
        isinstance(op, ops.ConvTranspose)
        and op.layout is DataLayout.NHWC
        and op.groups > 1
        and kernel.shape(kernel.anchor.sources[1])[:2] == (op.groups, 1)
        and set(op.window.dilations) == {1}
    )


def write_transposed(kernel: Fused) -> None:
    """An item takes one output row, a pixel by a vector of channels at a time."""
    code = kernel.code
    *outer, width, channels = kernel.shape(kernel.anchor.destinations[0])
    lanes = vector_pieces(channels, 16)[0][1]
    row = unflatten(code.work_item(math.prod(outer)), tuple(outer))
    with (
        code.loop("column", width, unroll=1) as column,
        code.loop("vector", ceil_div(channels, lanes), unroll=1) as vector,
    ):
        channel = code.variable("c", fitted(vector * lanes, channels - lanes), channels)
        _write_transposed(kernel, Point((*row, column, Index.of(channel)), channel, lanes))


def _write_transposed(kernel: Fused, point: Point) -> None:
    """One output, from the taps that fall on whole input pixels: every stride-th of them."""
    op, code, x = kernel.anchor.op, kernel.code, kernel.anchor.sources[0]
    assert isinstance(op, ops.ConvTranspose)
    m, window = kernel.math(kernel.anchor.destinations[0], point), op.window
    image, *output, channel = point.coords
    nearest = []
    for at, stride, (before, _) in zip(output, window.strides, window.pads):
        lift = ceil_div(max(-before, 0), stride)
        pixel, tap = divmod(at + before + lift * stride, stride)
        nearest.append((pixel - lift, tap))
    total = m.let(m.number(0))
    with code.loops("back", tuple(map(ceil_div, window.kernel, window.strides))) as back:
        source = tuple(pixel - n for (pixel, _), n in zip(nearest, back))
        taps = tuple(tap + n * s for (_, tap), n, s in zip(nearest, back, window.strides))
        with code.when(inside(source, kernel.shape(x)[1:-1]) + inside(taps, window.kernel)):
            value = kernel.factor(0, kernel.value(x, point.at((image, *source, channel))), m.width)
            code.accumulate(total, value, depthwise_weights(kernel, taps, channel, point), m.dtype)
    kernel.finish(point, with_bias(kernel, total, channel, point, m.dtype))
