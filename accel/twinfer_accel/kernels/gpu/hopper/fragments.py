"""Warpgroup products whose left factor is in registers, in the fragments of `mma.sync`.

The right factor lies in local memory, in swizzled lines of 64 halves as in the ring.
"""

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.gpu.hopper.instructions import CHUNKS, WARPGROUP
from twinfer_accel.kernels.gpu.ptx import FACTOR

FEATURE = "wgmma.fragments"
ALIGNMENT = 1024
"""The bytes of eight lines, after which the swizzle repeats."""

ORDERING = """\
// Shows the tensor cores what this item has written to local memory. A barrier must follow.
#define SHOW_LINES() __asm__ volatile("fence.proxy.async.shared::cta;" : : : "memory")
#define START_FRAGMENTS() __asm__ volatile("//sm_90a wgmma.fence.sync.aligned;" : : : "memory")
#define AWAIT_FRAGMENTS() __asm__ volatile( \\
    "//sm_90a wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : : : "memory")

// Keeps the compiler from moving work on a value across this point.
static inline float4 pinned(float4 value)
{
    float w = value.s0, x = value.s1, y = value.s2, z = value.s3;
    __asm__ volatile("" : "+f"(w), "+f"(x), "+f"(y), "+f"(z) : : "memory");
    return (float4)(w, x, y, z);
}"""


def name(width: int, lines_are_terms: bool) -> str:
    return f"multiply_{width}_by_{'terms' if lines_are_terms else 'columns'}"


def multiplier(width: int, lines_are_terms: bool) -> str:
    """Defines a function that starts to add 16 terms to 64 rows of `width` sums.

    The right factor starts at chunk `start` of `pool`. If its lines are terms, the columns from 64
    on lie `plane` chunks further.
    """
    count = width // 2
    own = ", ".join(f"s{i} = sums[{i // 4}].s{i % 4}" for i in range(count))
    sums, left = (", ".join(f"%{i}" for i in x) for x in (range(count), range(count, count + 4)))
    stores = (f"sums[{i // 4}].s{i % 4} = s{i};" for i in range(count))
    return f"""{FACTOR}\
static inline __attribute__((always_inline)) void {name(width, lines_are_terms)}(
    float4 *sums, uint4 left, __local const uint4 *pool, uint start, uint plane)
{{
    const uint place = ((uint)(size_t)pool >> 4) + start + (plane << 16);
    const ulong described = 0x40000040UL << 32 | place;
    float {own};
    __asm__ volatile("//sm_90a wgmma.mma_async.sync.aligned.m64n{width}k16.f32."
        FACTOR "." FACTOR " {{{sums}}}, {{{left}}}, %{count + 4}, 1, 1, 1, {int(lines_are_terms)};"
        : {", ".join(f'"+f"(s{i})' for i in range(count))}
        : "r"(left.s0), "r"(left.s1), "r"(left.s2), "r"(left.s3), "l"(described));
    {" ".join(stores)}
}}"""


_WIDTH = 80
_KERNEL = f"""
__kernel __attribute__((reqd_work_group_size({WARPGROUP}, 1, 1)))
void trial(__global const uint4 *given, __global uint4 *found)
{{
    __local uint4 lines[{_WIDTH * CHUNKS}] __attribute__((aligned({ALIGNMENT})));
    const int item = get_local_id(0);
    for (int at = item; at < {_WIDTH * CHUNKS}; at += {WARPGROUP})
        lines[at ^ at / 8 % 8] = given[at];
    const uint4 left = given[item];
    SHOW_LINES();
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 sums[] = {{{", ".join(["pinned(0)"] * (_WIDTH // 8))}}};
    START_FRAGMENTS();
    {name(_WIDTH, lines_are_terms=False)}(sums, left, lines, 2, 128);
    {name(_WIDTH, lines_are_terms=True)}(sums, left, lines, 0, 128);
    AWAIT_FRAGMENTS();
    #pragma unroll
    for (int i = 0; i < {_WIDTH // 8}; i++)
        found[item * {_WIDTH // 8} + i] = convert_uint4(pinned(sums[i]));
}}"""

TRIAL = "\n".join([ORDERING, multiplier(_WIDTH, False), multiplier(_WIDTH, True), _KERNEL])


def trial_values() -> tuple[Array, Array]:
    """What `TRIAL` is given, and what it must find."""
    lines = np.arange(_WIDTH * 64).reshape(_WIDTH, 64) ** 2 % 23
    left = lines[:16].reshape(4, 8, 4, 2, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(64, 16)
    right = lines[:, 16:32].T + np.hstack([lines[:16], lines[16:32]])[:, :_WIDTH]
    by_item = (left @ right).reshape(4, 2, 8, _WIDTH // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    return lines.astype(np.float16), by_item
