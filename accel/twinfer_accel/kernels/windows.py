"""Pooling and depthwise convolution, one output at a time."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.types import DataLayout, DType
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Coords, Index, Point, flatten
from twinfer_accel.kernels.movement import by_lanes
from twinfer_accel.kernels.scalars import c_type, lowest


def under_tap(window: ops.Window, output: Sequence[Index], tap: Sequence[Index]) -> Coords:
    """The input coordinates under `tap`, which may lie in the padding."""
    return tuple(
        o * stride + t * dilation - before
        for o, t, stride, dilation, (before, _) in zip(
            output, tap, window.strides, window.dilations, window.pads
        )
    )


def reaches(window: ops.Window, axis: int, pixels: int) -> dict[int, list[tuple[int, int]]]:
    """For each input under a run of pixels, the pixels and taps that use it."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in itertools.product(range(pixels), range(window.kernel[axis])):
        reach = pixel * window.strides[axis] + tap * window.dilations[axis] - window.pads[axis][0]
        uses.setdefault(reach, []).append((pixel, tap))
    return dict(sorted(uses.items()))


def inside(coords: Sequence[Index], extents: Sequence[int]) -> list[str]:
    return [condition for at, extent in zip(coords, extents) for condition in at.within(0, extent)]


@contextmanager
def _taps(
    kernel: Fused, op: ops.Pool | ops.Conv, x: int, point: Point
) -> Iterator[tuple[Coords, str]]:
    """Loop over the taps that lie on the input, with the value under each."""
    batch, channel, output = op.layout.unpack(point.coords)
    with kernel.code.loops("tap", op.window.kernel) as tap:
        coords = under_tap(op.window, output, tap)
        with kernel.code.when(inside(coords, op.layout.unpack(kernel.shape(x))[2])):
            yield tap, kernel.value(x, point.at(op.layout.pack(batch, channel, coords)))


def _lanes_differ(op: ops.Pool | ops.Conv, point: Point) -> bool:
    return any(map(point.varies, op.layout.unpack(point.coords)[2]))


def pool(kernel: Fused, op: ops.Pool, component: KernelComponent, point: Point) -> str:
    """Pool by the first lane's taps, unless the other lanes' cross an edge."""
    if not _lanes_differ(op, point):
        return _pooled(kernel, op, component, point)
    code, (_, _, output) = kernel.code, op.layout.unpack(point.coords)
    extents = op.layout.unpack(kernel.shape(component.sources[0]))[2]
    starts, interior = under_tap(op.window, output, [Index()] * len(output)), []
    for start, span, extent in zip(starts, op.window.spans, extents):
        if (step := start.step(point.lane)) not in (0, 1):
            return by_lanes(kernel, component, point)
        interior += start.within(0, extent - span - point.width + 2) if step else []
    m = kernel.math(component.destinations[0], point)
    result = m.let(m.number(0))
    with code.block(f"if ({' && '.join(interior) or 1})"):
        code.line(f"{result} = {_pooled(kernel, op, component, point)};")
    usual = kernel.split_vectors
    with code.block("else"):
        code.line(f"{result} = {by_lanes(kernel, component, point)};")
    kernel.split_vectors = usual
    return result


def _pooled(kernel: Fused, op: ops.Pool, component: KernelComponent, point: Point) -> str:
    if isinstance(op, ops.AveragePool):
        return _mean(kernel, op, component, point)
    m = kernel.math(component.sources[0], point)
    best = m.let(m.number(lowest(m.dtype)))
    with _taps(kernel, op, component.sources[0], point) as (_, value):
        kernel.code.line(f"{best} = {m.extreme(value, '>', best)};")
    return best


def _mean(kernel: Fused, op: ops.AveragePool, component: KernelComponent, point: Point) -> str:
    (x,), code, window = component.sources, kernel.code, op.window
    m = kernel.math(x, point)
    total = m.let(m.number(0))
    with _taps(kernel, op, x, point) as (_, value):
        code.line(f"{total} += {value};")
    counts = []
    extents, output = op.layout.unpack(kernel.shape(x))[2], op.layout.unpack(point.coords)[2]
    for axis, (extent, (before, after)) in enumerate(zip(extents, op.counted)):
        counts.append(code.name("count"))
        code.line(f"int {counts[-1]} = 0;")
        with code.loop("tap", window.kernel[axis]) as tap:
            at = under_tap(window, output, [tap] * len(output))[axis]
            with code.when(at.within(-before, extent + after)):
                code.line(f"{counts[-1]}++;")
    count = " * ".join(counts)
    return m.let(f"{total} / ({c_type(m.dtype)})({count} ? {count} : 1)")


def is_pointwise(op: ops.Op) -> bool:
    """Whether this is a plain 1×1 convolution with the channels last."""
    return (
        isinstance(op, ops.Conv)
        and op.layout is DataLayout.NHWC
        and {op.groups, *op.window.kernel, *op.window.strides} == {1}
        and not any(map(any, op.window.pads))
    )


def is_depthwise(kernel: Fused) -> bool:
    op = kernel.anchor.op
    return isinstance(op, ops.Conv) and kernel.shape(kernel.anchor.sources[1])[:2] == (op.groups, 1)


def depthwise_weights(
    kernel: Fused, tap: Coords, channel: Index, point: Point, k: int = 0, dtype: DType | None = None
) -> str:
    """For a group's k-th input. Constants are packed with the channels last, to load as vectors.

    With `dtype`, they are packed and named in that type, and not in that of the sum.
    """
    tensor = kernel.anchor.sources[1]
    weights = kernel.constant(tensor)
    if weights is None:
        value = kernel.value(tensor, point.at((channel, Index.of(k), *tap)))
        return kernel.factor(1, value, point.width)
    packed = np.moveaxis(weights, (1, 0), (-2, -1))
    table = kernel.table("depthwise", lambda: packed.astype(dtype or kernel.dtype(tensor)))
    value = kernel.load(table + flatten((*tap, Index.of(k), channel), packed.shape), point)
    return value if dtype else kernel.factor(1, value, point.width)


def with_bias(kernel: Fused, total: str, channel: Index, point: Point, dtype: DType) -> str:
    """A convolution's sum, plus its bias if it has one."""
    for bias in kernel.anchor.sources[2:]:
        total = kernel.code.let(
            dtype, point.width, f"{total} + {kernel.value(bias, point.at([channel]))}"
        )
    return total


def depthwise(kernel: Fused, op: ops.Conv, component: KernelComponent, point: Point) -> str:
    if _lanes_differ(op, point):
        return by_lanes(kernel, component, point)
    m, channel = kernel.math(component.destinations[0], point), op.layout.unpack(point.coords)[1]
    total = m.let(m.number(0))
    with _taps(kernel, op, component.sources[0], point) as (tap, value):
        weight = depthwise_weights(kernel, tap, channel, point)
        kernel.code.accumulate(total, kernel.factor(0, value, point.width), weight, m.dtype)
    return with_bias(kernel, total, channel, point, m.dtype)
