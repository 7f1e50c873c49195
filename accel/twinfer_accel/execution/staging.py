"""Copies to and from a discrete GPU by way of pinned memory, which it reads at full speed."""

import functools

import numpy as np
import pyopencl as cl

from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device
from twinfer_accel.execution import direct
from twinfer_accel.execution.stream import OpenCLStream
from twinfer_accel.memory.parts import in_parts
from twinfer_accel.memory.pinned import pinned_array

_LARGEST = 256 * 2**20
"""Pinned pages cannot be swapped out, so a larger array is left to the driver."""


def _copy_part(target: Array, source: Array, part: slice) -> None:
    np.copyto(target[part], source[part])


class StagedStream(OpenCLStream):
    """Copies through pinned arrays. The bus takes each part as soon as the host has copied it.

    The n-th copy after a `finish` uses the n-th pinned array, so a repeated run makes none.
    """

    def __init__(self, device: Device, threads: int | None = None) -> None:
        super().__init__(device, threads)
        self._pinned: dict[int, Array] = {}
        self._used = 0
        self._arriving: list[tuple[Array, Array]] = []

    def __del__(self) -> None:
        # The pinned arrays must outlive the copies from them.
        if getattr(self, "_pinned", None):
            self.queue.finish()

    def finish(self) -> None:
        arrived, self._arriving, self._used = self._arriving, [], 0
        super().finish()
        for data, pinned in arrived:
            in_parts(data.size, functools.partial(_copy_part, data, pinned))

    def _send(self, data: Array, memory: cl.Buffer, at: int) -> None:
        pinned, send = self._next(data), super()._send
        if pinned is None:
            send(data, memory, at)
            return
        queue = self.queue.flushed()

        def take(part: slice) -> None:
            _copy_part(pinned, data, part)
            if direct.write(queue, memory, at + part.start, pinned[part]) != cl.status_code.SUCCESS:
                send(pinned[part], memory, at + part.start)

        in_parts(data.size, take)

    def _fetch(self, data: Array, memory: cl.Buffer, at: int) -> None:
        pinned = self._next(data)
        super()._fetch(data if pinned is None else pinned, memory, at)
        if pinned is not None:
            self._arriving.append((data, pinned))

    def _next(self, like: Array) -> Array | None:
        """None if the array is better left to the driver, or no more memory can be pinned."""
        self._used += 1
        held = self._pinned.get(self._used)
        if held is not None and (held.shape, held.dtype) == (like.shape, like.dtype):
            return held
        if not 0 < like.nbytes <= _LARGEST:
            return None
        pinned = pinned_array(self.queue.device, like)
        if pinned is not None:
            self._pinned[self._used] = pinned
        return pinned


def create_stream(device: Device, threads: int | None) -> OpenCLStream:
    """A stream that stages its copies, unless the device shares the host's memory."""
    is_apart = device.is_emulated or not device.entry.handle.host_unified_memory
    return StagedStream(device, threads) if is_apart else OpenCLStream(device, threads)
