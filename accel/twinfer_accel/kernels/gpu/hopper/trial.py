"""Two products that use all of Hopper's instructions, and what they must give."""

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.gpu.hopper import floats, instructions
from twinfer_accel.kernels.gpu.hopper.instructions import (
    CHUNKS,
    LINE_BYTES,
    RING_BYTES,
    ROWS,
    WARPGROUP,
)

ITEMS = 3 * WARPGROUP
_WIDTH, _STAGES = 32, 3
_LINES = ROWS + 2 * _WIDTH

KERNEL = f"""
__kernel __attribute__((reqd_work_group_size({ITEMS}, 1, 1)))
void trial(__global uint4 *given, __global uint *found)
{{
    const int thread = get_local_id(0);
    {instructions.opening(buffers=4, buffer_bytes=RING_BYTES // 4, teams=2, team_warps=4)}
    if (thread < 128) {{
        SHED_REGISTERS(56);
        for (int step = 0; step < 2 * {_STAGES}; step++) {{
            const Place buffer = await_empty(&ring);
            __global const uint4 *own = given + step / {_STAGES} * {_LINES * CHUNKS};
            if (thread == 0)
                copy_block(&ring, buffer + 8192, own + 512, 8192);
            for (int at = thread; at < 512 && step < {_STAGES}; at += 128)
                copy_chunk(buffer + at * 16, own + at, step != 1);
            for (int at = thread; at < 2048 && step >= {_STAGES}; at += 128)
                copy_float(buffer + at * 4, (__global const float *)own + at, true);
            mark_full(&ring);
            advance(&ring);
        }}
        AWAIT_COPIES();
    }}
    OTHERWISE {{
        TAKE_REGISTERS(224);
        const int turn = in_all_lanes(thread / 128 - 1);
        float sums[16] = {{0}};
        await_turn(&ring, turn);
        seek(&ring, turn * {_STAGES});
        for (int stage = 0; stage < {_STAGES}; stage++) {{
            const Place buffer = await_full(&ring);
            if (turn == 0) {{
                SHOW_CHUNKS();
                START_PRODUCTS(&ring);
                #pragma unroll
                for (int at = 0; at < 128; at += 32)
                    multiply_{_WIDTH}(&ring, sums, buffer, buffer + 8192, at);
                END_PRODUCTS(&ring);
                AWAIT_ALL_PRODUCTS_BUT(&ring, 0);
            }} else
                multiply_floats_{_WIDTH}(&ring, sums, buffer, buffer + 8192);
            advance(&ring);
            mark_empty(&ring);
        }}
        pass_turn(&ring, turn);
        #pragma unroll
        for (int i = 0; i < 16; i++) {{
            PIN(&ring, sums[i]);
            found[(thread - 128) * 16 + i] = sums[i];
        }}
    }}
}}"""

SOURCE = "\n".join(
    [
        # An error would spoil the context, so here a wait that gives up only gives wrong values.
        '#define GIVE_UP ""',
        instructions.RING,
        instructions.multiplier(_WIDTH),
        *floats.definitions(_WIDTH),
        KERNEL,
    ]
)


def _lines(dtype: type[np.floating]) -> Array:
    """A buffer of whole numbers. As floats, the left ones have a low part."""
    count = LINE_BYTES // np.dtype(dtype).itemsize
    lines = (np.arange(_LINES * count) ** 2 % 23).reshape(_LINES, count).astype(dtype)
    if dtype is np.float32:
        lines[:ROWS] += 2048
    return lines


def given() -> Array:
    """The bytes of a buffer of halves and of one of floats."""
    line = np.arange(2 * _LINES)[:, None]
    both = np.vstack([_lines(dtype).view(np.uint8) for dtype in (np.float16, np.float32)])
    return np.asarray(both.reshape(len(both), CHUNKS, -1)[line, np.arange(CHUNKS) ^ line % 8])


def expected() -> Array:
    """Each item's sums. The first team's second step has a left factor of zeros."""
    left, right, _ = np.split(_lines(np.float16).astype(np.int64), [ROWS, ROWS + _WIDTH])
    of_halves = left @ right.T * (_STAGES - 1)
    left, high, low = np.split(_lines(np.float32).astype(np.int64), [ROWS, ROWS + _WIDTH])
    of_floats = left @ high.T + (left & ~1) @ low.T
    by_item = np.stack([of_halves, of_floats]).reshape(2, 4, 2, 8, _WIDTH // 8, 4, 2)
    return by_item.transpose(0, 1, 3, 5, 4, 2, 6)
