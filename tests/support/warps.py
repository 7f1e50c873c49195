"""NVIDIA's instructions in portable OpenCL C, so that their schedules run on the emulated GPU.

Lanes trade values through local memory. Copies land only when their batch is waited for, and
their places hold poison until then.
"""

import itertools
from dataclasses import replace

from support import warpgroups
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import fragments

_INLINED = (
    warpgroups.FACTORS
    + """
// If Clang folds a local array's address into a function, all of PoCL's threads share the array.
#define INLINED static inline __attribute__((always_inline))"""
)

STATE = """{
    __local uint4 lane_values[512];
    __local uint4 *copy_places[64];
    uint4 copy_values[64];
    int copy_batches[64], copies = 0, landed = 0, batches = 0;
"""

DEFINITIONS = {
    ptx.ASYNC_COPY: """
#define start_copy(to, from, wanted) do { \\
    copy_places[copies % 64] = (to); \\
    *(to) = (uint4)(0x7F7F7F7F); \\
    copy_values[copies % 64] = (wanted) ? vload4(0, (__global const uint *)(from)) : (uint4)(0); \\
    copy_batches[copies++ % 64] = batches; } while (0)
#define END_BATCH() batches++
#define AWAIT_ALL_BATCHES_BUT(n) \\
    for (; landed < copies && copy_batches[landed % 64] < batches - n; landed++) \\
        *copy_places[landed % 64] = copy_values[landed % 64]
""",
    ptx.TENSOR_CORES: _INLINED
    + """
INLINED __local const ushort *traded(__local uint4 *values, uint4 a, uint4 b)
{
    barrier(CLK_LOCAL_MEM_FENCE);
    values[2 * get_local_id(0)] = a;
    values[2 * get_local_id(0) + 1] = b;
    barrier(CLK_LOCAL_MEM_FENCE);
    return (__local const ushort *)(values + get_local_id(0) / 32 * 64);
}

INLINED uint4 fragments(__local uint4 *values, uint4 row, int transposed)
{
    __local const ushort *rows = traded(values, row, 0);
    const int lane = get_local_id(0) % 32;
    ushort halves[8];
    for (int i = 0; i < 8; i++) {
        const int r = lane / 4, c = lane % 4 * 2 + i % 2;
        halves[i] = rows[(i / 2 * 8 + (transposed ? c : r)) * 16 + (transposed ? r : c)];
    }
    return as_uint4(vload8(0, halves));
}

INLINED float4 multiplied(__local uint4 *values, uint4 a, uint2 b, float4 total)
{
    __local const half *lanes = (__local const half *)traded(values, a, (uint4)(b, b));
    const int lane = get_local_id(0) % 32;
    float sums[4] = {0};
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++) {
            const int row = lane / 4, column = lane % 4 * 2 + i % 2, pair = k % 8 / 2;
            sums[i] += factor_at((row * 4 + pair) * 16 + k / 8 * 4 + i / 2 * 2 + k % 2, lanes)
                * factor_at((column * 4 + pair) * 16 + 8 + k / 8 * 2 + k % 2, lanes);
        }
    return total + vload4(0, sums);
}

#define left_fragments(row) fragments(lane_values, *(row), 0)
#define right_fragments(row) fragments(lane_values, *(row), 1)
#define multiply_fragments(a, b, total) multiplied(lane_values, a, b, total)
""",
    ptx.DOT4: """
static int dot4(int4 a, uint b) { a *= convert_int4(as_char4(b)); return a.x + a.y + a.z + a.w; }
#define dot4_uchar(a, b, total) (dot4(convert_int4(as_uchar4((uint)(a))), b) + (total))
#define dot4_char(a, b, total) (dot4(convert_int4(as_char4((uint)(a))), b) + (total))
""",
    ptx.FENCE: """
#define DEVICE_FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define load_published(from) *(volatile __global const uint4 *)(from)
""",
    ptx.SHUFFLE: _INLINED
    + """
INLINED float shuffled(__local uint4 *values, float own, int bits)
{
    barrier(CLK_LOCAL_MEM_FENCE);
    values[get_local_id(0)] = as_uint(own);
    barrier(CLK_LOCAL_MEM_FENCE);
    return as_float(values[get_local_id(0) ^ bits].s0);
}

// If this is inlined, PoCL takes `bits` to be the same in all items.
static __attribute__((noinline)) uint rounded_pair(float2 pair)
{
    uint bits;
    vstore_half2_rte(pair, 0, (half *)&bits);
    const uint2 wide = as_uint2(pair);
    if (IS_BRAIN) bits = as_uint(convert_ushort2(wide + 0x7FFF + (wide >> 16 & 1) >> 16));
    return bits;
}

#define halves(pair) rounded_pair(pair)
#define from_lane(own, bits) shuffled(lane_values, own, bits)
#define power_of_two(x) exp2((float)(x))
""",
    ptx.LOGIC: "#define and_then_or(x, mask, bits) ((x) & (mask) | (bits))",
    ptx.STREAMING: "#define load_once(from) (*(from))",
    ptx.RECIPROCAL: """
#define reciprocal(x) (1.0f / (x))
static float within_one(float x) { return fabs(x) > 1 ? copysign(1.0f, x) : x; }
""",
}

ORDERING = (
    warpgroups.FACTORS
    + """
#define SHOW_LINES()
#define START_FRAGMENTS()
#define AWAIT_FRAGMENTS()
#define pinned(x) (float4)(x)

static inline __attribute__((always_inline)) void add_lines(float *sums, int width, int by_terms,
    __local const half *lanes, __local const half *pool, int start, int plane)
{
    const int item = get_local_id(0);
    for (int i = 0; i < width / 2; i++)
        for (int k = 0; k < 16; k++) {
            const int lane = item / 4 * 4 + k % 8 / 2, column = i / 4 * 8 + item % 4 * 2 + i % 2;
            const int across = column / 64 * plane * 8 + k * 64 + column % 64;
            const int at = start * 8 + (by_terms ? across : column * 64 + k);
            sums[i] += factor_at(lane * 8 + k / 8 * 4 + i % 4 / 2 * 2 + k % 2, lanes)
                * factor_at(at ^ at / 64 % 8 * 8, pool);
        }
}

#define multiply_lines(width, by_terms, sums, left, pool, start, plane) \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    lane_values[get_local_id(0)] = left; \\
    barrier(CLK_LOCAL_MEM_FENCE); \\
    add_lines((float *)sums, width, by_terms, \\
        (__local const half *)lane_values, (__local const half *)pool, start, plane)
"""
)

SWAPS = {ptx.DEFINITIONS[feature]: text for feature, text in DEFINITIONS.items()}
SWAPS |= warpgroups.SWAPS | {fragments.ORDERING: ORDERING}
for width, by_terms in itertools.product(range(16, 128 + 1, 16), (False, True)):
    SWAPS[fragments.multiplier(width, by_terms)] = (
        f"#define {fragments.name(width, by_terms)}(sums, left, pool, start, plane) "
        f"multiply_lines({width}, {by_terms:d}, sums, left, pool, start, plane)"
    )


def portable(kernel):
    """The same kernel without inline PTX."""
    # PoCL may take one item's branch for all, unless a barrier follows it.
    text = kernel.signature_and_body.replace("{\n", STATE, 1)
    if "from_lane" in text:
        text = text.removesuffix("}") + "barrier(CLK_LOCAL_MEM_FENCE);\n}"
    return replace(
        kernel,
        helpers=tuple(SWAPS.get(helper, helper) for helper in kernel.helpers),
        signature_and_body=text,
    )
