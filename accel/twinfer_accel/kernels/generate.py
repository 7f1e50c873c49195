"""Chooses the schedule of a group."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.graph import ops
from twinfer.graph.types import Array, TensorType
from twinfer_accel.kernels import movement, packed, resize, windows
from twinfer_accel.kernels.anchors import AnchoredPolicy
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.cpu import loops as cpu_loops
from twinfer_accel.kernels.cpu import schedule as cpu_schedule
from twinfer_accel.kernels.fused import Fused, Inliner
from twinfer_accel.kernels.gpu import loops as gpu_loops
from twinfer_accel.kernels.gpu import schedule as gpu_schedule
from twinfer_accel.kernels.gpu import winograd as gpu_winograd
from twinfer_accel.kernels.index import Point
from twinfer_accel.kernels.scalars import C_TYPES, DOUBLE
from twinfer_accel.kernels.target import Target

_INLINERS: dict[type[ops.Op], Inliner] = {
    ops.AveragePool: windows.pool,
    ops.Conv: windows.depthwise,
    ops.Dequantize: packed.dequantize,
    ops.Gather: movement.gather,
    ops.GatherElements: movement.gather_elements,
    ops.MaxPool: windows.pool,
    ops.Pad: movement.pad,
    ops.Resize: resize.resize,
}

_MAX_PARTS = 32
"""Of a concat or split in one of a GPU's launches."""
_MAX_ELEMENTS = 2**30
"""Kernels index with 32-bit integers, and tiles may overhang."""


def refusal(tensors: Sequence[TensorType], target: Target) -> str | None:
    """Why no kernel can be written over these tensors, if so."""
    for tensor in tensors:
        if tensor.dtype.name not in C_TYPES or (tensor.dtype == DOUBLE and not target.has_double):
            return f"no {tensor.dtype.name} tensors"
        if tensor.size > _MAX_ELEMENTS:
            return f"{tensor} has more than 2^30 elements"
    return None


def generate(group: KernelComponentGroup, target: Target) -> Iterator[tuple[Kernel, Array]]:
    """The group's kernel with its packed constants.

    On a CPU, a concat or split that copies has one for each part. On a GPU, Winograd's method has
    three for each round. An empty result has none.
    """
    assert isinstance(group.policy, AnchoredPolicy)
    anchor = group.policy.anchor(group.components[0])
    blank = Fused(group, anchor, target, _INLINERS)
    title = " + ".join(component.op.label for component in group.components)
    families = [list(run) for _, run in itertools.groupby(group.components, group.policy.anchor)]
    if len(families) > 1:
        members = [_sibling(blank, group, components) for components in families]
        gpu_schedule.write_siblings(blank, members)
        yield blank.code.finish(title)
    elif isinstance(anchor.op, ops.Concat | ops.Split):
        for kernel in _copies(blank, anchor.op):
            yield kernel.code.finish(title)
    elif not target.is_cpu and group.policy.winograd_size(anchor):
        yield from gpu_winograd.generate(blank, title)
    elif all(blank.shape(anchor.destinations[0])):
        schedule = cpu_schedule if target.is_cpu else gpu_schedule
        schedule.write(blank)
        yield blank.code.finish(title)


def _sibling(whole: Fused, group: KernelComponentGroup, components: list[KernelComponent]) -> Fused:
    """Some of a group's components, writing to the code of the whole."""
    assert isinstance(group.policy, AnchoredPolicy)
    own, made = KernelComponentGroup(group.policy), {y for c in components for y in c.destinations}
    own.components, own.outputs = components, tuple(y for y in group.outputs if y in made)
    kernel = Fused(own, group.policy.anchor(components[0]), whole.target, _INLINERS)
    kernel.code = whole.code
    return kernel


def _copies(blank: Fused, op: ops.Concat | ops.Split) -> Iterator[Fused]:
    anchor, joins = blank.anchor, isinstance(op, ops.Concat)
    if joins:
        (whole,), parts = anchor.destinations, anchor.sources
    else:
        (whole,), parts = anchor.sources, anchor.destinations
    starts = itertools.accumulate((blank.shape(part)[op.axis] for part in parts), initial=0)

    def copy(part: int, start: int) -> Callable[[Fused, Point], None]:
        def body(kernel: Fused, point: Point) -> None:
            moved = point.at(c + start if a == op.axis else c for a, c in enumerate(point.coords))
            if joins:
                kernel.store(whole, moved, kernel.value(part, point))
            else:
                kernel.store(part, point, kernel.value(whole, moved))

        return body

    loops = [(blank.shape(part), copy(part, start)) for part, start in zip(parts, starts)]
    loops = [(shape, body) for shape, body in loops if math.prod(shape)]
    step = 1 if blank.target.is_cpu else min(_MAX_PARTS, blank.target.max_tensors - 1)
    for first in range(0, len(loops), step):
        kernel = blank.scratch()
        if kernel.target.is_cpu:
            cpu_loops.pointwise(kernel, *loops[first])
        else:
            gpu_loops.side_by_side(kernel, loops[first : first + step])
        yield kernel
