"""Hopper's instructions, as functions over inline PTX.

A warpgroup is four warps. One, the loader, fills a ring of buffers in local memory. The others
multiply what it brings, and hand each buffer back. A step is one use of one buffer.

The driver compiles OpenCL C for `sm_90`, which lacks these instructions and that much local
memory. So they are written as comments, and `enabled` rewrites the PTX for a second build.
"""

import re

from twinfer_accel.kernels.gpu.ptx import FACTOR

WARPGROUPS = "wgmma"
"""The name of the feature."""
WARPGROUP = 128
ROWS = 64
"""A warpgroup multiplies this many at once."""
LINE_BYTES, CHUNKS = 128, 8
"""A buffer has a line of terms for each row and column. Chunk c of line n lies at c ^ n % 8."""
STEP_BYTES = 32
"""Of a line, which one instruction multiplies."""
RING_BYTES = 200 * 1024
MOST_BUFFERS = 12
_BARRIER_BYTES = 384

_HIDDEN = "//sm_90a "

RING = """\
typedef uint Place;
// Each item keeps its own place in the ring: a slot, and the parity of its round.
typedef struct { Place start; uint buffers, buffer_bytes, teams, slot, parity, slot_before; } Ring;

#define SM_90A "//sm_90a "

static inline void seek(Ring *ring, uint step)
{
    ring->slot = step % ring->buffers;
    ring->parity = step / ring->buffers % 2;
}

// A division in every step would take longer than a small tile's products.
static inline void advance(Ring *ring)
{
    const bool wraps = ring->slot + 1 == ring->buffers;
    ring->slot_before = ring->slot;
    ring->slot = wraps ? 0 : ring->slot + 1;
    ring->parity ^= wraps;
}

// The barriers follow the buffers.
static inline Place buffer_of(const Ring *ring, uint slot)
{
    return ring->start + slot * ring->buffer_bytes;
}
static inline Place filled(const Ring *ring, uint slot)
{
    return buffer_of(ring, ring->buffers) + slot * 8;
}
static inline Place emptied(const Ring *ring, uint slot) { return filled(ring, slot) + 128; }
static inline Place passed(const Ring *ring, uint turn)
{
    return filled(ring, turn % ring->teams) + 256;
}

// Tells the compiler that all lanes of a warp have this value.
static inline int in_all_lanes(int value)
{
    __asm__ volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
    return value;
}

static inline void expect_arrivals(Place barrier, uint count)
{
    __asm__ volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(barrier), "r"(count) : "memory");
}

static inline void arrive(Place barrier)
{
    __asm__ volatile("mbarrier.arrive.shared.b64 _, [%0];" : : "r"(barrier) : "memory");
}

// A wait that outlasts four million tries ends the launch with an error.
#ifndef GIVE_UP
#define GIVE_UP "trap;"
#endif
static inline void await_phase(Place barrier, uint phase)
{
    __asm__ volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\\n"
        "AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra DONE;\\n"
        "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 4194304; @p bra AGAIN;\\n"
        GIVE_UP "\\nDONE: }" : : "r"(barrier), "r"(phase & 1) : "memory");
}

static inline void start_barriers(const Ring *ring, uint team_warps)
{
    const uint own = get_local_id(0);
    if (own < ring->buffers) {
        // Each of the loader's items arrives, and so does its copy of a block.
        expect_arrivals(filled(ring, own), 128 + 1);
        expect_arrivals(emptied(ring, own), team_warps);
    }
    if (own < ring->teams)
        expect_arrivals(passed(ring, own), team_warps);
    __asm__ volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// Frees their memory for other uses.
static inline void end_barriers(const Ring *ring)
{
    const uint own = get_local_id(0);
    if (own < ring->buffers)
        __asm__ volatile("mbarrier.inval.shared.b64 [%0]; mbarrier.inval.shared.b64 [%1];"
            : : "r"(filled(ring, own)), "r"(emptied(ring, own)) : "memory");
    if (own < ring->teams)
        __asm__ volatile("mbarrier.inval.shared.b64 [%0];" : : "r"(passed(ring, own)) : "memory");
}

#define PLACE_RING(ring, bytes) \\
    __asm__ volatile(SM_90A "{ .shared .align 1024 .b8 ring[" #bytes "]; mov.u32 %0, ring; }" \\
        : "=r"(ring.start))
#define OPEN_RING(ring, buffers, buffer_bytes, teams, team_warps, bytes) \\
    Ring ring = {0, buffers, buffer_bytes, teams}; \\
    PLACE_RING(ring, bytes); \\
    start_barriers(&ring, team_warps); \\
    barrier(CLK_LOCAL_MEM_FENCE)
#define CLOSE_RING(ring)

// The loader's branch comes first, and this stands between it and that of the others.
#define OTHERWISE else
#define SHED_REGISTERS(n) __asm__ volatile(SM_90A "setmaxnreg.dec.sync.aligned.u32 " #n ";")
#define TAKE_REGISTERS(n) __asm__ volatile(SM_90A "setmaxnreg.inc.sync.aligned.u32 " #n ";")

static inline Place await_empty(Ring *ring)
{
    await_phase(emptied(ring, ring->slot), ring->parity ^ 1);
    return buffer_of(ring, ring->slot);
}

// Writes zeros, and reads nothing, unless `wanted`.
static inline void copy_chunk(Place to, __global const void *from, bool wanted)
{
#ifdef UNALIGNED
    const uint4 x = wanted ? as_uint4(vload16(0, (__global const uchar *)from)) : (uint4)(0);
    __asm__ volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
        : : "r"(to), "r"(x.s0), "r"(x.s1), "r"(x.s2), "r"(x.s3) : "memory");
#else
    __asm__ volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        : : "r"(to), "l"((ulong)from), "r"(wanted ? 16 : 0) : "memory");
#endif
}

static inline void copy_float(Place to, __global const float *from, bool wanted)
{
    __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
        : : "r"(to), "l"((ulong)from), "r"(wanted ? 4 : 0) : "memory");
}

// One item does this once in each step.
static inline void copy_block(Ring *ring, Place to, __global const void *from, uint size)
{
    __asm__ volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        : : "r"(to), "l"((ulong)from), "r"(size), "r"(filled(ring, ring->slot)) : "memory");
}

// The buffer is full once the copies that every item has started are done.
static inline void mark_full(Ring *ring)
{
#ifdef UNALIGNED
    __asm__ volatile("cp.async.wait_all;" : : : "memory");
    arrive(filled(ring, ring->slot));
#else
    __asm__ volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
        : : "r"(filled(ring, ring->slot)) : "memory");
#endif
}

#define AWAIT_COPIES() __asm__ volatile("cp.async.wait_all;" : : : "memory")

static inline Place await_full(Ring *ring)
{
    await_phase(filled(ring, ring->slot), ring->parity);
    return buffer_of(ring, ring->slot);
}

// Shows the tensor cores what `copy_chunk` wrote.
#define SHOW_CHUNKS() __asm__ volatile("fence.proxy.async.shared::cta;" : : : "memory")

// Hands back the buffer of the step before.
static inline void mark_empty(Ring *ring)
{
    if (get_local_id(0) % 32 == 0)
        arrive(emptied(ring, ring->slot_before));
}

// Teams take the steps of one tile each, in turn.
static inline void await_turn(Ring *ring, uint turn)
{
    if (turn)
        await_phase(passed(ring, turn - 1), (turn - 1) / ring->teams);
}

static inline void pass_turn(Ring *ring, uint turn)
{
    if (get_local_id(0) % 32 == 0)
        arrive(passed(ring, turn));
}

#define START_PRODUCTS(ring) __asm__ volatile(SM_90A "wgmma.fence.sync.aligned;" : : : "memory")
#define END_PRODUCTS(ring) \\
    __asm__ volatile(SM_90A "wgmma.commit_group.sync.aligned;" : : : "memory")
#define AWAIT_ALL_PRODUCTS_BUT(ring, n) \\
    __asm__ volatile(SM_90A "wgmma.wait_group.sync.aligned " #n ";" : : : "memory")
// Keeps the compiler from moving a use of a sum across this point.
#define PIN(ring, sum) __asm__ volatile("" : "+f"(sum) : : "memory")

// Swizzled lines of 128 bytes, with 1,024 bytes from each eight to the next.
static inline ulong described(Place lines, uint offset)
{
    return 0x40000040UL << 32 | (lines >> 4) + (0x10000 + offset / 16);
}"""


def ring_bytes(buffers: int, buffer_bytes: int) -> int:
    return buffers * buffer_bytes + _BARRIER_BYTES


def opening(buffers: int, buffer_bytes: int, teams: int, team_warps: int) -> str:
    """The statement that declares `ring`, which all items of the group must reach."""
    size = ring_bytes(buffers, buffer_bytes)
    return f"OPEN_RING(ring, {buffers}, {buffer_bytes}, {teams}, {team_warps}, {size});"


def multiplier(width: int) -> str:
    """Defines `multiply_WIDTH`, which adds 64 rows by 16 terms by `width` columns to the sums.

    The terms lie `offset` bytes into the lines.

    Lane l of warp w has the rows 16·w + l / 4 and the one 8 below. Of each eight columns it has
    2·(l % 4) and the next: sums 0 and 1 in the upper row, 2 and 3 in the lower, and so on.
    """
    count = width // 2
    names = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"((sums)[{i}])' for i in range(count))
    return f"""{FACTOR}\
#define multiply_{width}(ring, sums, left, right, offset) __asm__ volatile( \\
    SM_90A "wgmma.mma_async.sync.aligned.m64n{width}k16.f32." FACTOR "." FACTOR " " \\
    "{{{names}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;" \\
    : {sums} \\
    : "l"(described(left, offset)), "l"(described(right, offset)))"""


def are_in(source: str) -> bool:
    """Whether a program needs the second build."""
    return _HIDDEN in source


def enabled(ptx: bytes) -> bytes:
    """A program's binary, which is PTX text, with the hidden instructions uncovered."""
    head, *kernels = re.split(r"(?=\.entry\b)", ptx.decode())
    head = re.sub(r"\.target sm_90\b", ".target sm_90a", head)
    return "".join([head, *map(_alone, kernels)]).replace(_HIDDEN, "").encode()


def _alone(kernel: str) -> str:
    """A kernel with a ring or a chain's pool has a multiprocessor to itself, and all its registers.

    The first reads nothing that it writes, but for the sums of its splits, which have loads of
    their own. The others are marked so, and may then pass its stores.
    No load of the second may be marked so, whatever the compiler takes from a member's `restrict`.
    """
    if " ring[" in kernel:
        kernel = re.sub(r"\bld\.global(?!\.nc|\.cg)", "ld.global.nc", kernel)
    elif " pool[" in kernel:
        kernel = kernel.replace("ld.global.nc", "ld.global")
    else:
        return kernel
    return kernel.replace("\n{", "\n.minnctapersm 1\n{", 1)
