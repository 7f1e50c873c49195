"""Instructions of NVIDIA's GPUs that OpenCL C lacks, as functions over inline PTX.

A schedule uses one only if the device passed its trial (`devices/probe.py`).
"""

ASYNC_COPY, TENSOR_CORES, DOT4, FENCE = "cp.async", "mma", "dp4a", "fence"
SHUFFLE, RECIPROCAL, LOGIC = "shfl", "rcp", "lop3"
BRAIN_FLOATS, STREAMING = "bf16", "ld.nc"
WARP = 32

USE_BRAIN_FLOATS = '#define FACTOR "bf16"'
"""Put first in a program, this has tensor cores multiply bfloat16 in place of half."""
FACTOR = """\
#ifndef FACTOR
#define FACTOR "f16"
#endif
"""

_DOT4 = """\
static inline int dot4_{scalar}(uint a, uint b, int total)
{{
    __asm__("dp4a.{kind}.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b));
    return total;
}}"""

_FRAGMENTS = """\
static inline uint4 {name}(__local const uint4 *row)
{{
    uint a, b, c, d;
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)(size_t)row) : "memory");
    return (uint4)(a, b, c, d);
}}"""

_MULTIPLY = (
    FACTOR
    + """\
static inline float4 multiply_fragments(uint4 a, uint2 b, float4 total)
{
    float w = total.s0, x = total.s1, y = total.s2, z = total.s3;
    __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32." FACTOR "." FACTOR ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(w), "+f"(x), "+f"(y), "+f"(z)
        : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1));
    return (float4)(w, x, y, z);
}"""
)

_ASYNC_COPY = """\
// Writes zeros, and reads nothing, unless `wanted`.
static inline void start_copy(__local uint4 *to, __global const void *from, bool wanted)
{
#ifdef UNALIGNED
    *to = wanted ? as_uint4(vload16(0, (__global const uchar *)from)) : (uint4)(0);
#else
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        : : "r"((uint)(size_t)to), "l"((ulong)from), "r"(wanted ? 16 : 0) : "memory");
#endif
}

#define END_BATCH() __asm__ volatile("cp.async.commit_group;" : : : "memory")
#define AWAIT_ALL_BATCHES_BUT(n) __asm__ volatile("cp.async.wait_group " #n ";" : : : "memory")"""

_FENCE = """\
// OpenCL 1.2 orders nothing between groups.
#define DEVICE_FENCE() __asm__ volatile("fence.acq_rel.gpu;" : : : "memory")

// Reads past the multiprocessor's own cache.
static inline uint4 load_published(__global const uint4 *from)
{
    uint a, b, c, d;
    __asm__ volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"((ulong)from));
    return (uint4)(a, b, c, d);
}"""

_SHUFFLE = (
    FACTOR
    + """\
// The value of the lane whose number differs from this one's in `bits`.
static inline float from_lane(float own, int bits)
{
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(own) : "r"(bits));
    return own;
}

static inline uint halves(float2 pair)
{
    const float first = pair.s0, second = pair.s1;
    uint bits;
    __asm__("cvt.rn." FACTOR "x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
    return bits;
}

// Within 2 ULP. A subnormal result is zero.
static inline float power_of_two(float x)
{
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}"""
)

QUICK_ERF = """\
// A minimax ratio in x^2, good to 10 ULP. From 3.92 on, erf rounds to 1.
static inline float quick_erf(float x)
{
    const float s = fmin(x * x, 15.3664f);
    float p = fma(s, 2.0501063e-06f, 0.00028487807f);
    p = fma(fma(fma(fma(p, s, 0.003765448f), s, 0.052748203f), s, 0.19040266f), s, 1.1283791f);
    float q = fma(fma(s, 3.8091668e-05f, 0.0011624929f), s, 0.01496888f);
    q = fma(fma(fma(q, s, 0.11410752f), s, 0.5020727f), s, 1.0f);
    return within_one(x * (p * reciprocal(q)));
}"""

_RECIPROCAL = """\
static inline float reciprocal(float x)
{
    __asm__("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Keeps the sign, and a NaN.
static inline float within_one(float x)
{
    __asm__("min.NaN.xorsign.abs.f32 %0, %0, 0f3F800000;" : "+f"(x));
    return x;
}"""

_LOGIC = """\
// With two constants, the compiler would take two instructions for this.
static inline uint and_then_or(uint x, uint mask, uint bits)
{
    __asm__("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(bits));
    return x;
}"""

_STREAMING = """\
// For constants that are read once. They would only crowd the multiprocessor's own cache.
static inline uint4 load_once(__global const uint4 *from)
{
    uint a, b, c, d;
    __asm__ volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"((ulong)from));
    return (uint4)(a, b, c, d);
}"""

DEFINITIONS = {
    ASYNC_COPY: _ASYNC_COPY,
    TENSOR_CORES: "\n\n".join(
        [
            _FRAGMENTS.format(name="left_fragments", order=""),
            _FRAGMENTS.format(name="right_fragments", order=".trans"),
            _MULTIPLY,
        ]
    ),
    DOT4: "\n\n".join(
        _DOT4.format(scalar=scalar, kind=kind)
        for scalar, kind in (("uchar", "u32"), ("char", "s32"))
    ),
    FENCE: _FENCE,
    SHUFFLE: _SHUFFLE,
    RECIPROCAL: _RECIPROCAL,
    LOGIC: _LOGIC,
    STREAMING: _STREAMING,
}


def multiplies(precision: str, features: frozenset[str]) -> bool:
    """Whether tensor cores take the 16-bit tensors of a model at this precision."""
    return TENSOR_CORES in features and (precision != "bfloat16" or BRAIN_FLOATS in features)
