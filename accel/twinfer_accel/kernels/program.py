"""The source of a program of kernels."""

from collections.abc import Sequence

from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.cpu.team import team_source
from twinfer_accel.kernels.target import Target


def distinct(kernels: Sequence[Kernel]) -> list[Kernel]:
    return list({kernel.name: kernel for kernel in kernels}.values())


def program_source(kernels: Sequence[Kernel], target: Target) -> str:
    # Each fused operator must round on its own. Clang contracts only within a statement, which
    # is how sums get their FMAs on a CPU; on a GPU, sums call fma().
    parts = [f"#pragma OPENCL FP_CONTRACT {'ON' if target.is_cpu else 'OFF'}"]
    if target.has_double:
        parts.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
    parts += dict.fromkeys(helper for kernel in kernels for helper in kernel.helpers)
    for kernel in kernels:
        head = f"__kernel __attribute__((reqd_work_group_size({kernel.group_size}, 1, 1)))"
        if target.is_cpu:
            head = f"static __attribute__((noinline, min_vector_width({32 * target.lanes})))"
        parts.append(f"// {kernel.title}\n{head}\nvoid {kernel.name}{kernel.signature_and_body}")
    if target.is_cpu:
        parts.append(team_source(kernels, caller_leads=not target.is_launched))
    return "\n\n".join(parts) + "\n"
