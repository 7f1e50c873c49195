"""Data movement whose source depends on a test or on other data."""

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.ops import PadMode
from twinfer_accel.kernels.checks import check_index
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.index import Index, Point


def by_lanes(kernel: Fused, component: KernelComponent, point: Point) -> str:
    """For an operator whose indexing is not the same in all lanes."""
    dtype = kernel.dtype(component.destinations[0])
    return kernel.lane_by_lane(dtype, point, lambda lane: kernel.compute(component, lane))


def pad(kernel: Fused, op: ops.Pad, component: KernelComponent, point: Point) -> str:
    (x,), code = component.sources, kernel.code
    axes = [
        (coord - before, extent, bool(before or after))
        for coord, (before, after), extent in zip(point.coords, op.pads, kernel.shape(x))
    ]
    crossing = [(at, extent) for at, extent, padded in axes if padded and point.varies(at)]
    steps = [at.step(point.lane) for at, _ in crossing]
    if crossing and (op.mode is not PadMode.CONSTANT or steps != [1]):
        return by_lanes(kernel, component, point)
    if op.mode is not PadMode.CONSTANT:
        coords = (_fold(code, op.mode, at, extent) if padded else at for at, extent, padded in axes)
        return kernel.value(x, point.at(coords))
    m = kernel.math(x, point)
    result = m.let(m.number(op.value))
    if not all(kernel.shape(x)):
        return result
    inside = [
        condition
        for at, extent, padded in axes
        if padded
        for condition in at.within(0, extent - point.width + 1 if point.varies(at) else extent)
    ]
    with code.when(inside):
        code.line(f"{result} = {kernel.value(x, point.at(at for at, _, _ in axes))};")
    if not inside:  # Its reader never asks for the padding.
        return result
    for at, extent in crossing:
        with code.block(f"else if ({' && '.join(at.within(1 - point.width, extent)) or 1})"):
            code.line(f"{result} = {by_lanes(kernel, component, point)};")
    return result


def _fold(code: Code, mode: PadMode, at: Index, extent: int) -> Index:
    """The source of a coordinate that may lie outside [0, extent)."""
    if mode is PadMode.EDGE or extent == 1:
        return code.index("edge", f"{at} < 0 ? 0 : {at} >= {extent} ? {extent - 1} : {at}", extent)
    period = {PadMode.WRAP: extent, PadMode.REFLECT: 2 * extent - 2}.get(mode, 2 * extent)
    phase = (at + period * -(min(at.low, 0) // period)) % period
    mirrored = Index.of(period - 1 if mode is PadMode.SYMMETRIC else period) - phase
    return code.index("fold", f"{phase} < {extent} ? {phase} : {mirrored}", extent)


def gather(kernel: Fused, op: ops.Gather, component: KernelComponent, point: Point) -> str:
    x, indices = component.sources
    end = op.axis + len(kernel.shape(indices))
    if any(map(point.varies, point.coords[op.axis : end])):
        return by_lanes(kernel, component, point)
    picked = _picked(kernel, component, op.axis, Point(point.coords[op.axis : end]))
    return kernel.value(x, point.at((*point.coords[: op.axis], picked, *point.coords[end:])))


def gather_elements(
    kernel: Fused, op: ops.GatherElements, component: KernelComponent, point: Point
) -> str:
    if point.width > 1:
        return by_lanes(kernel, component, point)
    picked = _picked(kernel, component, op.axis, point)
    coords = (*point.coords[: op.axis], picked, *point.coords[op.axis + 1 :])
    return kernel.value(component.sources[0], point.at(coords))


def _picked(kernel: Fused, component: KernelComponent, axis: int, point: Point) -> Index:
    """The index at `point`, checked, and then brought into range whatever it holds."""
    x, indices = component.sources
    extent, i = kernel.shape(x)[axis], kernel.value(indices, point)
    if kernel.may_fail(component):
        check_index(kernel.code, component, i, extent)
    above = f"{i} < {extent} ? {i} : {extent - 1}"
    return kernel.code.index(
        "picked", f"{i} < {-extent} ? 0 : {i} < 0 ? {i} + {extent} : {above}", extent
    )
