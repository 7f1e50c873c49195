"""Chooses the schedule of a group on a GPU."""

import os

from twinfer.fusion.components import KernelComponent
from twinfer.fusion.context import WorkloadContext
from twinfer.graph import ops
from twinfer_accel.kernels import windows
from twinfer_accel.kernels.contraction import contraction_of
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu import depthwise, gemm, loops
from twinfer_accel.kernels.pointwise import whole_anchor
from twinfer_accel.kernels.rows import ROW_OPERATORS
from twinfer_accel.kernels.target import Target


def merges(
    first: KernelComponent, second: KernelComponent, context: WorkloadContext, target: Target
) -> bool:
    """Whether a depthwise convolution should run within the pointwise one that reads it."""
    return bool(os.environ.get("MERGE"))


def write(kernel: Fused) -> None:
    op = kernel.anchor.op
    if depthwise.applies(kernel):
        depthwise.write(kernel)
    elif isinstance(op, ops.Filter | ops.MatMul) and not windows.is_depthwise(kernel):
        gemm.write(contraction_of(kernel))
    elif isinstance(op, ROW_OPERATORS):
        loops.rows(kernel)
    else:
        loops.pointwise(kernel, kernel.shape(kernel.anchor.destinations[0]), whole_anchor)
