"""Chooses the schedule of a group on a GPU."""

import math
from collections.abc import Sequence

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.graph import ops
from twinfer.graph.types import Shape
from twinfer_accel.kernels import windows
from twinfer_accel.kernels.code import Choice
from twinfer_accel.kernels.contraction import contraction_of
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import depthwise, gemm, loops, recurrence, teams
from twinfer_accel.kernels.gpu.attention import kernel as attention
from twinfer_accel.kernels.gpu.attention.blocks import Block
from twinfer_accel.kernels.gpu.hopper.instructions import WARPGROUPS
from twinfer_accel.kernels.gpu.hopper.tiles import WarpgroupTile
from twinfer_accel.kernels.gpu.tiles import Unit
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.kernels.pointwise import whole_anchor
from twinfer_accel.kernels.rows import ROW_OPERATORS
from twinfer_accel.kernels.target import Target

_SMALL = 4096
"""Up to this many results for each multiprocessor, a step takes about as long as its launch."""


def is_small(shape: Shape, target: Target) -> bool:
    return math.prod(shape) <= _SMALL * target.units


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


def write(kernel: Fused) -> None:
    op = kernel.anchor.op
    if depthwise.applies(kernel):
        depthwise.write(kernel)
    elif attention.applies(kernel):
        attention.Attention(kernel).write()
    elif isinstance(op, ops.Filter | ops.MatMul) and not windows.is_depthwise(kernel):
        gemm.write(contraction_of(kernel))
    elif isinstance(op, ops.Recur):
        recurrence.GpuLoop(kernel).write()
    elif isinstance(op, ROW_OPERATORS):
        teams.write(kernel)
    else:
        loops.pointwise(kernel, kernel.shape(kernel.anchor.destinations[0]), whole_anchor)
