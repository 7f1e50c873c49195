"""A product that uses all of Hopper's instructions, and what it must give."""

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.gpu.hopper import instructions
from twinfer_accel.kernels.gpu.hopper.instructions import DEPTH, RING_BYTES, ROWS, WARPGROUP

ITEMS = 3 * WARPGROUP
_WIDTH, _STAGES = 32, 3

KERNEL = f"""
__kernel __attribute__((reqd_work_group_size({ITEMS}, 1, 1)))
void trial(__global uint4 *given, __global uint *found)
{{
    const int thread = get_local_id(0);
    {instructions.opening(buffers=4, buffer_bytes=RING_BYTES // 4, teams=2, team_warps=4)}
    if (thread < 128) {{
        SHED_REGISTERS(56);
        for (int step = 0; step < 2 * {_STAGES}; step++) {{
            const Place buffer = await_empty(&ring, step);
            if (thread == 0)
                copy_block(&ring, step, buffer + 8192, given + 512, 4096);
            for (int chunk = thread; chunk < 512; chunk += 128)
                copy_chunk(buffer + chunk * 16, given + chunk, step != 1);
            mark_full(&ring, step);
        }}
        AWAIT_COPIES();
    }}
    OTHERWISE {{
        TAKE_REGISTERS(224);
        const int turn = thread / 128 - 1;
        float sums[16] = {{0}};
        await_turn(&ring, turn);
        for (int step = turn * {_STAGES}; step < (turn + 1) * {_STAGES}; step++) {{
            const Place buffer = await_full(&ring, step);
            START_PRODUCTS(&ring);
            #pragma unroll
            for (int at = 0; at < 128; at += 32)
                multiply_{_WIDTH}(&ring, sums, buffer + at, buffer + 8192 + at);
            END_PRODUCTS(&ring);
            AWAIT_ALL_PRODUCTS_BUT(&ring, 0);
            mark_empty(&ring, step);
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
    # An error would spoil the context, so here a wait that gives up only gives wrong values.
    ['#define GIVE_UP ""', instructions.RING, instructions.multiplier(_WIDTH), KERNEL]
)


def given() -> Array:
    """The lines of both factors, as they lie in a buffer."""
    return (np.arange((ROWS + _WIDTH) * DEPTH) ** 2 % 23).astype(np.float16)


def expected() -> Array:
    """Each item's sums. The first team's second step has a left factor of zeros."""
    line = np.arange(ROWS + _WIDTH)[:, None]
    lines = given().reshape(-1, 8, 8)[line, np.arange(8) ^ line % 8].reshape(-1, DEPTH)
    product = lines[:ROWS].astype(np.int64) @ lines[ROWS:].astype(np.int64).T
    by_item = product.reshape(4, 2, 8, _WIDTH // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    return np.stack([by_item * (_STAGES - 1), by_item * _STAGES])
