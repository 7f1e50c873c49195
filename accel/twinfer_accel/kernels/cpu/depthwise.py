"""Depthwise convolution on a CPU: a run of pixels by one vector of channels.

Groups of a few channels go the same way, with each input spread over its group's lanes.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import DataLayout
from twinfer_accel.kernels.code import lanes_of, splat
from twinfer_accel.kernels.cpu import x86
from twinfer_accel.kernels.cpu.loops import between, fitted, run_of
from twinfer_accel.kernels.cpu.tiles import FMA_LATENCY, LOAD_COST
from twinfer_accel.kernels.elementwise import Math
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, ceil_div, unflatten, vector_pieces
from twinfer_accel.kernels.scalars import CHAR, FLOAT, UCHAR, c_type
from twinfer_accel.kernels.windows import (
    depthwise_weights,
    inside,
    is_depthwise,
    reaches,
    under_tap,
    with_bias,
)

_LONGEST_RUN = 8
"""A run is written out in full, so this limits its code."""

Finish: TypeAlias = Callable[[Point, str], None]

MAX_TAPS = 9
"""A longer row of weights would not stay in registers."""
_DEEPEST = 4
"""With more inputs to a group, a register tile is about as fast, and has less code."""


def applies(kernel: Fused) -> bool:
    op = kernel.anchor.op
    return (
        isinstance(op, ops.Conv)
        and op.layout is DataLayout.NHWC
        and op.window.kernel[-1] <= MAX_TAPS
        and (is_depthwise(kernel) or _has_small_groups(kernel, op))
    )


def _has_small_groups(kernel: Fused, op: ops.Conv) -> bool:
    """Whether a vector holds the outputs of whole groups, which are too small for a tile."""
    outputs, depth = kernel.shape(kernel.anchor.sources[1])[:2]
    return op.groups > 1 and 0 < depth <= _DEEPEST and _lanes(kernel) % (outputs // op.groups) == 0


def _lanes(kernel: Fused) -> int:
    return vector_pieces(kernel.shape(kernel.anchor.destinations[0])[-1], kernel.target.lanes)[0][1]


def _run_length(width: int, window: ops.Window, registers: int) -> int:
    """The cheapest count of pixels to do at once. Neighbours share loads, but may overhang."""
    taps, stride = window.kernel[-1], window.strides[-1]

    def cost(run: int) -> float:
        loads = min(run * taps, (run - 1) * stride + window.spans[-1]) + taps
        return ceil_div(width, run) * (
            max(run * taps, loads, FMA_LATENCY * taps) + loads * LOAD_COST
        )

    return min(range(1, min(width, _LONGEST_RUN, max(registers - taps - 2, 1)) + 1), key=cost)


def write(kernel: Fused) -> None:
    """An item takes one output row, or a part of one if there are more cores than rows."""
    outer = kernel.shape(kernel.anchor.destinations[0])[:-2]
    shape = (*outer, ceil_div(kernel.target.units, math.prod(outer)))
    *row, part = unflatten(kernel.code.work_item(math.prod(shape)), shape)
    write_row(kernel, tuple(row), kernel.finish, (part, shape[-1]))


def write_row(
    kernel: Fused, row: Coords, finish: Finish, share: tuple[Index, int] = (Index(), 1)
) -> None:
    """`share` is a part of the row, and the number of parts.

    The last run and vector move back to fit.
    """
    op, code = kernel.anchor.op, kernel.code
    assert isinstance(op, ops.Conv)
    *_, width, channels = kernel.shape(kernel.anchor.destinations[0])
    lanes, run = _lanes(kernel), _run_length(width, op.window, kernel.target.registers)
    runs = ceil_div(width, run)
    with between(code, "run", *run_of(code, *share, runs), runs) as number:
        first = code.index("column", fitted(number * run, width - run), width - run + 1)
        with code.loop("vector", ceil_div(channels, lanes), unroll=1) as vector:
            channel = code.variable("c", fitted(vector * lanes, channels - lanes), channels)
            point = Point((*row, first, Index.of(channel)), channel, lanes)
            _write_run(kernel, op, point, run, finish)


def _sums_bytes_in_floats(kernel: Fused) -> bool:
    """Whether every partial sum is exact in a float. Without VNNI, floats are quicker."""
    x, w = kernel.anchor.sources[:2]
    op, weights = kernel.anchor.op, kernel.constant(w)
    assert isinstance(op, ops.Conv)
    if kernel.dtype(x) not in (CHAR, UCHAR) or weights is None or x86.has_vnni(kernel.target):
        return False
    sizes = np.abs(weights.reshape(len(weights), -1), dtype=np.float64).sum(axis=1)
    return bool(sizes.max() * (255 + abs(op.zero_point)) <= 2**24)


def _accumulate(kernel: Fused, m: Math, total: str, value: str, weight: str) -> None:
    x, w = map(kernel.dtype, kernel.anchor.sources[:2])
    are_shorts = not m.is_float and x.itemsize == 1 and np.can_cast(w, np.int16)
    if are_shorts and m.width >= 8 and x86.is_available(kernel.target):
        x86.accumulate_shorts(m.code, total, value, weight, m.width)
    else:
        m.code.accumulate(total, value, weight, m.dtype)


def _input(kernel: Fused, op: ops.Conv, point: Point, k: int) -> str:
    """For each of the output channels at `point`, the k-th input of its group."""
    code, (x, w, *_) = kernel.code, kernel.anchor.sources
    if is_depthwise(kernel):
        return kernel.value(x, point)
    each, depth = kernel.shape(w)[0] // op.groups, kernel.shape(w)[1]
    first = code.variable("c", point.coords[-1] // each * depth, kernel.shape(x)[-1])
    inputs, groups = Point((*point.coords[:-1], Index.of(first)), first), point.width // each
    held: dict[int, str] = {}
    pieces = vector_pieces(groups * depth, point.width) if groups > 1 else [(k, 1)]
    for start, width in pieces:
        value = kernel.value(x, inputs.part(start, width))
        held.update(enumerate(lanes_of(value, width), start))
    lanes = ", ".join(held[lane // each * depth + k] for lane in range(point.width))
    return code.let(kernel.dtype(x), point.width, splat(lanes, kernel.dtype(x), point.width))


def _write_run(kernel: Fused, op: ops.Conv, point: Point, run: int, finish: Finish) -> None:
    code, window, (x, w, *_) = kernel.code, op.window, kernel.anchor.sources
    image, *leading, first, channel = point.coords
    *heights, width = kernel.shape(x)[1:-1]
    result, sums = kernel.math(kernel.anchor.destinations[0], point), code.name("sum")
    as_floats = FLOAT if _sums_bytes_in_floats(kernel) else None
    m = Math(code, FLOAT, point.width) if as_floats else result
    code.line(f"{c_type(m.dtype, m.width)} {sums}[{run}] = {{{', '.join([m.number(0)] * run)}}};")
    taps = range(window.kernel[-1])
    uses = reaches(window, -1, run)
    with code.loops("tap", window.kernel[:-1]) as tap:
        above: Coords = under_tap(window, leading, tap)
        with code.when(inside(above, heights)):
            for k in range(kernel.shape(w)[1]):
                weights = [
                    depthwise_weights(kernel, (*tap, Index.of(t)), channel, point, k, as_floats)
                    for t in taps
                ]
                for reach, users in uses.items():
                    column = first * window.strides[-1] + reach
                    with code.when(column.within(0, width)):
                        value = _input(kernel, op, point.at((image, *above, column, channel)), k)
                        value = kernel.factor(0, value, m.width)
                        if m.dtype != result.dtype:
                            value = m.let(code.convert(value, result.dtype, m.dtype, m.width))
                        for pixel, t in users:
                            _accumulate(kernel, m, f"{sums}[{pixel}]", value, weights[t])
    with code.loop("pixel", run, unroll=run) as pixel_index:
        at = point.at((image, *leading, first + pixel_index, channel))
        total = result.let(code.convert(f"{sums}[{pixel_index}]", m.dtype, result.dtype, m.width))
        finish(at, with_bias(kernel, total, channel, at, result.dtype))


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
