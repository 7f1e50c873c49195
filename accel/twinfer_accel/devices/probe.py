"""Finds which inline PTX a GPU has, by running each instruction and checking what it gives."""

import os
import warnings

import numpy as np
import pyopencl as cl

from twinfer.graph.types import BFLOAT16, Array
from twinfer_accel.devices import second_build
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import chain, fragments, instructions, trial
from twinfer_accel.kernels.gpu.hopper.instructions import WARPGROUP
from twinfer_accel.kernels.scalars import HALF

_HOPPER = 9
"""The one compute capability that has `wgmma`."""

_KERNEL = """
__kernel __attribute__((reqd_work_group_size(32, 1, 1)))
void trial(__global const uint4 *given, __global uint4 *found)
{{
    __local uint4 shared[64];
    const int lane = get_local_id(0);
    {body}
}}"""

_BODIES = {
    ptx.ASYNC_COPY: """
        start_copy(shared + lane, given + lane, lane % 2);
        END_BATCH();
        AWAIT_ALL_BATCHES_BUT(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        found[lane] = shared[31 - lane];""",
    ptx.TENSOR_CORES: """
        shared[lane] = given[lane];
        barrier(CLK_LOCAL_MEM_FENCE);
        __local const uint4 *row = shared + lane % 16 * 2 + lane / 16;
        float4 sums = multiply_fragments(left_fragments(row), right_fragments(row).lo, 0);
        found[lane] = convert_uint4(sums);""",
    ptx.DOT4: """
        const uint a = given[lane].s0, b = given[lane].s1;
        found[lane] = as_uint4((int4)(dot4_uchar(a, ~b, 7), dot4_char(~a, b, 7), 0, 0));""",
    ptx.FENCE: """
        DEVICE_FENCE();
        found[lane] = load_published(given + 31 - lane);""",
    ptx.SHUFFLE: """
        const uint pair = halves((float2)(lane, 1));
        found[lane] = (uint4)(from_lane(lane, 5), pair, rint(power_of_two(lane % 8)), 0);""",
    ptx.RECIPROCAL: """
        const float held = within_one((lane - 16) * 0.125f), lost = within_one(NAN);
        const float share = rint(64 * reciprocal(1 << lane % 4));
        found[lane] = (uint4)(share, 8 + 8 * held, lost != lost, 0);""",
    ptx.LOGIC: """
        found[lane] = (uint4)(and_then_or(lane, 6, 3));""",
    ptx.STREAMING: """
        found[lane] = load_once(given + 31 - lane);""",
}


def _expected(feature: str, halves: Array) -> Array:
    words, lanes = halves.reshape(32, 8).view(np.uint32), np.arange(32)
    if feature == ptx.TENSOR_CORES:
        square = halves.astype(np.int64) @ halves[:, :8].astype(np.int64)
        return np.hstack([square[:8].reshape(32, 2), square[8:].reshape(32, 2)])
    if feature == ptx.DOT4:
        a, b = words.view(np.uint8).reshape(32, 4, 4).transpose(1, 0, 2)[:2]
        factors = (a, (~b).view(np.int8)), ((~a).view(np.int8), b.view(np.int8))
        sums = [(x.astype(np.int64) * w).sum(axis=1) + 7 for x, w in factors]
        return np.stack([*sums, 0 * lanes, 0 * lanes], axis=1)
    if feature == ptx.SHUFFLE:
        pairs = np.stack([lanes, lanes**0], axis=1).astype(np.float16).view(np.uint32)
        return np.stack([lanes ^ 5, pairs[:, 0], 2 ** (lanes % 8), 0 * lanes], axis=1)
    if feature == ptx.LOGIC:
        return np.stack([lanes & 6 | 3] * 4, axis=1)
    if feature == ptx.RECIPROCAL:
        return np.stack([64 >> lanes % 4, np.clip(lanes - 8, 0, 16), lanes**0, 0 * lanes], axis=1)
    return np.asarray(words * (lanes % 2)[:, None] if feature == ptx.ASYNC_COPY else words)[::-1]


def passes(context: cl.Context, feature: str) -> bool:
    if feature == instructions.WARPGROUPS:
        return gives(context, trial.SOURCE, trial.ITEMS, trial.given(), trial.expected())
    if feature == fragments.FEATURE:
        return gives(context, fragments.TRIAL, WARPGROUP, *fragments.trial_values())
    if feature == chain.FEATURE:
        return gives(context, chain.TRIAL, chain.TRIAL_ITEMS, *chain.trial_values())
    head, dtype = "", np.dtype(HALF)
    if feature == ptx.BRAIN_FLOATS:
        head, dtype, feature = f"{ptx.USE_BRAIN_FLOATS}\n", BFLOAT16, ptx.TENSOR_CORES
    halves = (np.arange(256) ** 2 % 23).astype(dtype).reshape(16, 16)
    source = head + ptx.DEFINITIONS[feature] + _KERNEL.format(body=_BODIES[feature])
    return gives(context, source, ptx.WARP, halves.view(np.uint16), _expected(feature, halves))


def gives(context: cl.Context, source: str, items: int, given: Array, expected: Array) -> bool:
    """Whether one group of the kernel `trial` builds, runs and stores the expected words."""
    found = np.zeros(expected.shape, np.uint32)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(context, source).build(["-w"])
            kernel = cl.Kernel(second_build.completed(program, source, ["-w"]), "trial")
        queue, flags = cl.CommandQueue(context), cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(context, flags, hostbuf=array) for array in (given, found)]
        kernel(queue, (items,), (items,), *buffers)
        cl.enqueue_copy(queue, found, buffers[1])
    except cl.Error:
        return False
    return np.array_equal(found, expected.astype(np.uint32))


def takes_ptx(device: cl.Device) -> bool:
    return "cl_nv_compiler_options" in device.extensions


def is_off() -> bool:
    return os.environ.get("TWINFER_PORTABLE", "0") not in ("", "0")


def features(context: cl.Context) -> frozenset[str]:
    """The instructions that pass. Only a driver that compiles through PTX is asked."""
    if is_off() or not takes_ptx(context.devices[0]):
        return frozenset()
    tried = [*_BODIES, ptx.BRAIN_FLOATS]
    if context.devices[0].compute_capability_major_nv == _HOPPER:
        tried += [instructions.WARPGROUPS, fragments.FEATURE, chain.FEATURE]
    return frozenset(feature for feature in tried if passes(context, feature))
