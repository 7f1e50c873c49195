"""Chooses the schedule of a group on a CPU."""

from twinfer.graph import ops
from twinfer_accel.kernels import windows
from twinfer_accel.kernels.contraction import contraction_of
from twinfer_accel.kernels.cpu import (
    attention,
    best_index,
    bfloat16_gemm,
    depthwise,
    gemm,
    integer_gemm,
    integer_winograd,
    loops,
    narrow,
    packed,
    packed_bytes,
    recurrence,
    separable,
    winograd,
)
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.pointwise import whole_anchor
from twinfer_accel.kernels.rows import ROW_OPERATORS


def write(kernel: Fused) -> None:
    op = kernel.anchor.op
    if depthwise.applies(kernel):
        depthwise.write(kernel)
    elif attention.applies(kernel):
        attention.write(kernel)
    elif plan := integer_winograd.schedule(kernel):
        integer_winograd.Writer(kernel, plan).write()
    elif integer_gemm.applies(kernel):
        integer_gemm.write(contraction_of(kernel))
    elif packed_bytes.applies(kernel):
        packed_bytes.write(contraction_of(kernel))
    elif packed.applies(kernel):
        packed.write(contraction_of(kernel))
    elif best_index.applies(kernel):
        best_index.write(kernel)
    elif depthwise.is_transposed(kernel):
        depthwise.write_transposed(kernel)
    elif separable.applies(kernel):
        separable.write(kernel)
    elif plan := winograd.schedule(kernel.anchor, kernel.group.context, kernel.target):
        winograd.Writer(kernel, plan).write()
    elif isinstance(op, ops.Filter | ops.MatMul) and not windows.is_depthwise(kernel):
        product = contraction_of(kernel)
        if narrow.applies(product):
            narrow.write(product)
        elif bfloat16_gemm.applies(product):
            bfloat16_gemm.write(product)
        else:
            gemm.write(product)
    elif isinstance(op, ops.Recur):
        recurrence.CpuLoop(kernel).write()
    elif isinstance(op, ROW_OPERATORS):
        loops.rows(kernel)
    else:
        # Finding a window or the neighbours costs the same for any width, so take a cache line.
        widest = 16 if isinstance(op, ops.Pool | ops.Resize) else 0
        loops.pointwise(kernel, kernel.shape(kernel.anchor.destinations[0]), whole_anchor, widest)
