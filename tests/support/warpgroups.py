"""Hopper's instructions in portable OpenCL C, so that their schedules run on the emulated GPU.

The loader runs to its end first, and every step has a buffer of its own in the kernel's scratch.
An item that breaks the ring's rules gets NaN for its sums.
"""

from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import floats, instructions
from twinfer_accel.kernels.gpu.hopper.tiles import WIDTHS

GROUP_BYTES = 2**21
"""Of scratch. It starts with a count of the arrivals at each step."""

FACTORS = f"""{ptx.FACTOR}
#define IS_BRAIN (sizeof(FACTOR) == sizeof("bf16"))
#define factor_at(at, from) \\
    (IS_BRAIN ? as_float((uint)((__local const ushort *)(from))[at] << 16) : vload_half(at, from))
"""

RING = f"""{FACTORS}
#define OPEN_RING(ring, buffers, buffer_bytes, teams, team_warps, bytes) \\
    const Place start = (Place)scratch + get_group_id(0) * {GROUP_BYTES}; \\
    Ring ring = {{start, buffers, buffer_bytes, teams}}; \\
    ring.is_broken = get_local_size(0) != 128 + teams * team_warps * 32
"""
RING += """
typedef __global uchar *Place;
typedef struct {
    Place start;
    int buffers, buffer_bytes, teams, is_broken;
    int step, has_turn, held, started, ended, done;  // The last three are one past a step.
} Ring;

#define OTHERWISE barrier(CLK_GLOBAL_MEM_FENCE); if (get_local_id(0) >= 128)
#define SHED_REGISTERS(n)
#define TAKE_REGISTERS(n)
#define CLOSE_RING(ring)
#define AWAIT_COPIES()
#define SHOW_CHUNKS()
#define copy_float(to, from, wanted) (*(__global float *)(to) = (wanted) ? *(from) : 0.0f)
#define in_all_lanes(value) (value)
#define seek(ring, to) ((ring)->step = (to))
#define advance(ring) ((ring)->step++)
#define arrivals(ring) ((__global uint *)(ring)->start + (ring)->step)
#define await_empty(ring) ((ring)->start + 1024 + (ring)->step * (ring)->buffer_bytes)
#define mark_full(ring) atomic_inc(arrivals(ring))
#define copy_chunk(to, from, wanted) \\
    vstore16((wanted) ? vload16(0, (__global const uchar *)(from)) : (uchar16)(0), 0, to)

static void copy_block(Ring *ring, Place to, __global const void *from, int size)
{
    for (int i = 0; i < size; i++) to[i] = ((__global const uchar *)from)[i];
    mark_full(ring);
}

static Place await_full(Ring *ring)
{
    const uint count = *arrivals(ring);
    ring->is_broken |= !count || count % 129 || ++ring->held > ring->buffers;
    ring->is_broken |= ring->teams > 1 && !ring->has_turn;
    ring->started = ring->step + 1;
    return await_empty(ring);
}

#define mark_empty(ring) ((ring)->held--, (ring)->is_broken |= (ring)->step > (ring)->done)
#define await_turn(ring, turn) ((ring)->has_turn = 1)
#define pass_turn(ring, turn) ((ring)->has_turn = 0)
#define START_PRODUCTS(ring)
#define END_PRODUCTS(ring) ((ring)->ended = (ring)->started)
#define AWAIT_ALL_PRODUCTS_BUT(ring, n) ((ring)->done = (ring)->ended - n)
#define PIN(ring, sum) if ((ring)->is_broken | (ring)->held | (ring)->has_turn) sum = NAN

static float8 chunk_at(const Ring *ring, Place at)
{
    const int offset = at - ring->start;
    at = ring->start + (offset ^ offset / 128 % 8 * 16);
    if (IS_BRAIN) return as_float8(convert_uint8(vload8(0, (__global const ushort *)at)) << 16);
    return vload_half8(0, (__global const half *)at);
}

static __attribute__((noinline)) void multiplied_lines(
    const Ring *ring, float *sums, int count, Place left, Place right, int item)
{
    for (int i = 0; i < count; i++)
        for (int at = 0; at < 32; at += 16) {
            const int row = item % 128 / 32 * 16 + item % 32 / 4 + i % 4 / 2 * 8;
            const int column = i / 4 * 8 + item % 4 * 2 + i % 2;
            const float8 a = chunk_at(ring, left + row * 128 + at);
            const float8 b = chunk_at(ring, right + column * 128 + at);
            sums[i] += dot(a.lo, b.lo) + dot(a.hi, b.hi);
        }
}
"""

FLOATS = """
static float float_at(const Ring *ring, Place at)
{
    const int offset = at - ring->start;
    return *(__global const float *)(ring->start + (offset ^ offset / 128 % 8 * 16));
}

// Tensor cores ignore the last 13 bits of a factor, and round their sums towards zero.
#define TF32(x) (double)as_float(as_uint(x) & 0xFFFFE000)
static float cut_short(double x)
{
    const float nearest = x;
    const int is_beyond = isfinite(nearest) && fabs((double)nearest) > fabs(x);
    return as_float(as_uint(nearest) - is_beyond);
}

static __attribute__((noinline)) void multiplied_floats(
    Ring *ring, float *sums, int width, int parts, Place left, Place right, int item)
{
    for (int i = 0; i < width / 2; i++) {
        const int row = item % 128 / 32 * 16 + item % 32 / 4 + i % 4 / 2 * 8;
        const int column = i / 4 * 8 + item % 4 * 2 + i % 2;
        double sum = 0;
        for (int n = parts > 1 ? 0 : 2 * 32; n < 3 * 32; n++) {
            const int pair = n / 32, at = n % 32 * 4;
            const float a = float_at(ring, left + row * 128 + at);
            const float high = parts > 1 ? high_part(a) : nearest_part(a);
            const float b = float_at(ring, right + (column + (pair == 1) * width) * 128 + at);
            sum += TF32(pair ? high : a - high) * TF32(b);
            if (n % 8 == 7) sum = cut_short(sum);
        }
        sums[i] = sum;
    }
    ring->done = ring->started;
}
"""

SWAPS = {instructions.RING: RING, floats.FRAGMENTS: FLOATS}
for width in WIDTHS:
    SWAPS[
        instructions.multiplier(width)
    ] = f"""#define multiply_{width}(ring, sums, left, right, at) \\
    multiplied_lines(ring, sums, {width // 2}, left + at, right + at, get_local_id(0))"""
    for parts in 1, 2:
        SWAPS[floats.multiplier(width, parts)] = (
            f"#define {floats.name(width, parts)}(ring, sums, left, right) "
            f"multiplied_floats(ring, sums, {width}, {parts}, left, right, get_local_id(0))"
        )
