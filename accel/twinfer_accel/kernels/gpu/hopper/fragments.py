"""Warpgroup products whose left factor is in registers, in the fragments of `mma.sync`.

The right factor lies in local memory as cores: eight consecutive chunks, each a line of 8 halves.
"""

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.gpu.hopper.instructions import WARPGROUP

FEATURE = "wgmma.fragments"

ORDERING = """\
// Shows the tensor cores what this item has written to local memory. A barrier must follow.
#define SHOW_CORES() __asm__ volatile("fence.proxy.async.shared::cta;" : : : "memory")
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

    It takes the chunks from a core to that of the next terms, and to that of the next columns.
    """
    count = width // 2
    own = ", ".join(f"s{i} = sums[{i // 4}].s{i % 4}" for i in range(count))
    sums, left = (", ".join(f"%{i}" for i in x) for x in (range(count), range(count, count + 4)))
    stores = (f"sums[{i // 4}].s{i % 4} = s{i};" for i in range(count))
    return f"""\
static inline __attribute__((always_inline)) void {name(width, lines_are_terms)}(
    float4 *sums, uint4 left, __local const uint4 *right, ulong next_terms, ulong next_columns)
{{
    const ulong described = (uint)(size_t)right >> 4 | next_terms << 16 | next_columns << 32;
    float {own};
    __asm__ volatile("//sm_90a wgmma.mma_async.sync.aligned.m64n{width}k16.f32.f16.f16 "
        "{{{sums}}}, {{{left}}}, %{count + 4}, 1, 1, 1, {int(lines_are_terms)};"
        : {", ".join(f'"+f"(s{i})' for i in range(count))}
        : "r"(left.s0), "r"(left.s1), "r"(left.s2), "r"(left.s3), "l"(described));
    {" ".join(stores)}
}}"""


_KERNEL = f"""
__kernel __attribute__((reqd_work_group_size({WARPGROUP}, 1, 1)))
void trial(__global const uint4 *given, __global uint4 *found)
{{
    __local uint4 cores[4 * 9];
    const int item = get_local_id(0);
    const uint4 left = given[item];
    if (item < 32)
        cores[item / 8 * 9 + item % 8] = left;
    SHOW_CORES();
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 sums[2] = {{pinned(0), pinned(0)}};
    START_FRAGMENTS();
    {name(16, lines_are_terms=False)}(sums, left, cores, 9, 18);
    {name(16, lines_are_terms=True)}(sums, left, cores, 9, 18);
    AWAIT_FRAGMENTS();
    found[2 * item] = convert_uint4(pinned(sums[0]));
    found[2 * item + 1] = convert_uint4(pinned(sums[1]));
}}"""

TRIAL = "\n".join([ORDERING, multiplier(16, False), multiplier(16, True), _KERNEL])


def trial_values() -> tuple[Array, Array]:
    """What `TRIAL` is given, and what it must find."""
    given = np.arange(WARPGROUP * 8) ** 2 % 23
    left = given.reshape(4, 8, 4, 2, 2, 2).transpose(0, 4, 1, 3, 2, 5).reshape(64, 16)
    cores = given[:256].reshape(2, 2, 8, 8)
    right = (cores.transpose(1, 3, 0, 2) + cores.transpose(1, 2, 0, 3)).reshape(16, 16)
    by_item = (left @ right).reshape(4, 2, 8, 2, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    return given.astype(np.float16), by_item
