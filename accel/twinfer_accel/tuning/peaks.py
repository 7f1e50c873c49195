"""The most that a device was seen to compute and to move."""

from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from twinfer_accel.devices.device import Device, driver_errors
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.tuning.timing import span, timing_queue

_CHAINS = 12
"""Independent sums, which hide each other's latency."""
_LONG_ENOUGH = 0.005
_STREAMED = 2**28
"""Bytes, well beyond any cache."""

_ARITHMETIC = """
__kernel void measured(__global {vector} *data, int rounds)
{{
    {vector} a = data[0], b = data[1], sums[{chains}];
    #pragma unroll
    for (int i = 0; i < {chains}; i++) sums[i] = data[2 + i];
    #pragma unroll 4
    for (int round = 0; round < rounds; round++) {{
        #pragma unroll
        for (int i = 0; i < {chains}; i++) sums[i] = {step};
    }}
    #pragma unroll
    for (int i = 1; i < {chains}; i++) sums[0] += sums[i];
    data[2 + {chains} + get_global_id(0)] = sums[0];
}}"""

_COPY = """
__kernel void measured(__global uint4 *data, int rounds)
{
    __global uint4 *own = data + get_global_id(0) * rounds;
    for (int i = 0; i < rounds; i++) own[get_global_size(0) * rounds + i] = own[i];
}"""


@dataclass(frozen=True)
class Peaks:
    """Per second."""

    flops: float
    tensor_core_flops: float | None
    bytes: float


def measure_peaks(device: Device) -> Peaks:
    target = device.target
    lanes = target.lanes if target.is_cpu else 4
    with driver_errors("measuring its peaks"):
        plain = _ARITHMETIC.format(vector=f"float{lanes}", chains=_CHAINS, step="sums[i] * a + b")
        flops, on_cores = _steps_a_second(device, plain) * 2 * lanes, None
        if ptx.TENSOR_CORES in target.features:
            step = "multiply_fragments(as_uint4(a), as_uint4(b).lo, sums[i])"
            source = _ARITHMETIC.format(vector="float4", chains=_CHAINS, step=step)
            source = ptx.DEFINITIONS[ptx.TENSOR_CORES] + source
            on_cores = _steps_a_second(device, source) * 2 * 16 * 8 * 16 / ptx.WARP
        size = 1 << min(_STREAMED, device.max_allocation).bit_length() - 1
        rounds = 4096 if device.entry.is_pocl else 1
        copy = _Trial(device, _COPY, size // 32 // rounds, size)
        return Peaks(flops, on_cores, size / copy.seconds(rounds))


def _steps_a_second(device: Device, source: str) -> float:
    items = device.target.units * (8 if device.target.is_cpu else 2048)
    trial, rounds = _Trial(device, source, items, (items + 2 + _CHAINS) * 64), 64
    while (seconds := trial.seconds(rounds)) < _LONG_ENOUGH and rounds < 2**28:
        rounds *= 4
    return items * rounds * _CHAINS / seconds


class _Trial:
    def __init__(self, device: Device, source: str, items: int, size: int) -> None:
        self._queue = timing_queue(device)
        self._kernel = cl.Kernel(device.compiler.from_source(source), "measured")
        self._data = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
        cl.enqueue_fill_buffer(self._queue, self._data, np.array([0.37], np.float32), 0, size)
        self._grid = (items,), (1,) if device.target.is_cpu else None

    def seconds(self, rounds: int) -> float:
        """The best of a few."""
        arguments = (self._queue, *self._grid, self._data, np.int32(rounds))
        events = [self._kernel(*arguments) for _ in range(5)]
        self._queue.finish()
        return min(map(span, events))
