"""Chooses the schedule of a group on a GPU."""

import math
from collections.abc import Sequence

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.graph import ops
from twinfer.graph.types import Shape
from twinfer_accel.kernels import windows
from twinfer_accel.kernels.code import Choice, Kernel
from twinfer_accel.kernels.contraction import contraction_of
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import depthwise, gemm, loops, recurrence, teams
from twinfer_accel.kernels.gpu.attention import kernel as attention
from twinfer_accel.kernels.gpu.attention import long, one_query
from twinfer_accel.kernels.gpu.attention.blocks import Block
from twinfer_accel.kernels.gpu.few_rows import kernel as few_rows
from twinfer_accel.kernels.gpu.hopper.instructions import WARPGROUPS
from twinfer_accel.kernels.gpu.hopper.tiles import WarpgroupTile
from twinfer_accel.kernels.gpu.siblings import Siblings
from twinfer_accel.kernels.gpu.tiles import Unit
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.pointwise import whole_anchor
from twinfer_accel.kernels.rows import ROW_OPERATORS
from twinfer_accel.kernels.target import Target

_SMALL = 4096
"""Up to this many results for each multiprocessor, a step takes about as long as its launch."""
_SHORT = 3 * _SMALL
"""Up to this many, it has no use for more than the one group that a chain keeps there."""
_TENSOR_CORE_GAIN = 10


def is_small(shape: Shape, target: Target) -> bool:
    return math.prod(shape) <= _SMALL * target.units


def load_of(group: KernelComponentGroup, kernel: Kernel, target: Target) -> float | None:
    """The multiply-adds of a short step for each multiprocessor, or None for a long step.

    Those on tensor cores count for less.
    """
    infos, products = group.context.infos, 0
    for component in group.components:
        op, results = component.op, math.prod(infos[component.destinations[0]].shape)
        if _is_serial(op):
            return None
        if isinstance(op, ops.MatMul):
            products += results * infos[component.sources[0]].shape[-1]
        elif isinstance(op, ops.Filter):
            products += results * math.prod(infos[component.sources[1]].shape[1:])
    if any(math.prod(infos[y].shape) > _SHORT * target.units for y in group.outputs):
        return None
    is_narrow = kernel.choice and kernel.choice.key.startswith(("tensor_cores", "attention"))
    return products / target.units / (_TENSOR_CORE_GAIN if is_narrow else 1)


def _is_serial(op: ops.Op) -> bool:
    """Whether it goes through its operands again and again, however small its result is."""
    is_ranking = isinstance(op, ops.TopIndices) and op.count > 1
    return is_ranking or isinstance(op, ops.Recur | ops.Suppress)


def shares_kernel(op: ops.Op, result: Shape, target: Target) -> bool:
    """Whether siblings with such a result should run as one.

    Warpgroups overlap one tile's store with the next one's products, so they gain at any size.
    """
    on_warpgroups = isinstance(op, ops.MatMul) and WARPGROUPS in target.features
    return on_warpgroups or is_small(result, target)


def uses_tensor_cores(choice: Choice) -> bool:
    in_warps = choice.key.startswith(Unit.TENSOR_CORES.name.lower())
    return in_warps or isinstance(choice.chosen, WarpgroupTile | Block)


def merges(
    first: KernelComponent, second: KernelComponent, context: WorkloadContext, target: Target
) -> bool:
    """Whether a depthwise convolution should run within the pointwise one that reads it.

    That saves a launch, but neighbours no longer share loads, and each panel repeats the work.
    """
    source, weights = (
        context.infos[tensor].shape for tensor in (second.sources[0], first.sources[1])
    )
    return is_small((*source, ceil_div(math.prod(weights[2:]), 9)), target)


def inlines(
    tree: Sequence[KernelComponent],
    reader: KernelComponent,
    context: WorkloadContext,
    target: Target,
) -> bool:
    """Whether cheap arithmetic should run within the pointwise convolution that reads it."""
    x = tree[-1].destinations[0]
    return (
        windows.is_pointwise(reader.op)
        and x not in reader.sources[1:]
        and context.types[x].dtype.kind == "f"
        and is_small(context.infos[x].shape, target)
        and all(
            isinstance(c.op, ops.BatchNorm)
            or (isinstance(c.op, ops.Elementwise) and c.op.function in gemm.CHEAP)
            for c in tree
        )
    )


def write_siblings(kernel: Fused, siblings: Sequence[Fused]) -> None:
    if few_rows.applies(kernel):
        few_rows.FewRows(kernel, siblings).write()
    else:
        gemm.write(Siblings(kernel, [contraction_of(sibling) for sibling in siblings]))


def write(kernel: Fused) -> None:
    op = kernel.anchor.op
    if depthwise.applies(kernel):
        depthwise.write(kernel)
    elif attention.applies(kernel):
        _write_attention(kernel)
    elif few_rows.applies(kernel):
        few_rows.FewRows(kernel, [kernel]).write()
    elif isinstance(op, ops.Filter | ops.MatMul) and not windows.is_depthwise(kernel):
        gemm.write(contraction_of(kernel))
    elif isinstance(op, ops.Recur):
        recurrence.GpuLoop(kernel).write()
    elif isinstance(op, ROW_OPERATORS):
        teams.write(kernel)
    else:
        loops.pointwise(kernel, kernel.shape(kernel.anchor.destinations[0]), whole_anchor)


def _write_attention(kernel: Fused) -> None:
    if long.applies(kernel):
        long.LongAttention(kernel).write()
    elif one_query.applies(kernel):
        one_query.OneQuery(kernel).write()
    else:
        attention.Attention(kernel).write()
