"""Copies to and from a discrete GPU by way of pinned memory, which it reads at full speed."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyopencl as cl

from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device
from twinfer_accel.execution.stream import OpenCLStream
from twinfer_accel.kernels.index import ceil_div
from twinfer_accel.memory.pinned import pinned_array

_LARGEST = 256 * 2**20
"""Pinned pages cannot be swapped out, so a larger array is left to the driver."""
_PART, _PAGE = 2**20, 4096
_COPIERS = min(os.cpu_count() or 1, 5)
"""One core copies more slowly than the bus. More than these wait for the interpreter."""


@functools.cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPIERS - 1, "twinfer-copy")


def _copy_part(target: Array, source: Array, part: slice) -> None:
    np.copyto(target[part], source[part])


def _in_parts(size: int, take: Callable[[slice], None]) -> None:
    """Have several threads `take` the parts of `size` bytes, each the next that is left."""
    count = min(max(size // _PART, 1), _COPIERS)
    step = ceil_div(size, count * _PAGE) * _PAGE
    parts = iter([slice(start, start + step) for start in range(0, size, step)])

    def work() -> None:
        for part in parts:
            take(part)

    pending: list[Future[None]] = []
    try:
        # Once the main thread has ended, an executor takes no more work.
        with contextlib.suppress(RuntimeError):
            for _ in range(count - 1):
                pending.append(_copiers().submit(work))
        work()
    finally:
        for future in pending:
            future.exception()
    for future in pending:
        future.result()


class StagedStream(OpenCLStream):
    """Copies through pinned arrays. The bus takes each part as soon as the host has copied it.

    The n-th copy after a `finish` uses the n-th pinned array, so a repeated run makes none.
    """

    def __init__(self, device: Device, threads: int | None = None) -> None:
        super().__init__(device, threads)
        self._pinned: dict[int, Array] = {}
        self._used = 0
        self._arriving: list[tuple[Array, Array]] = []

    def finish(self) -> None:
        arrived, self._arriving, self._used = self._arriving, [], 0
        super().finish()
        for data, pinned in arrived:
            _in_parts(data.size, functools.partial(_copy_part, data, pinned))

    def _send(self, data: Array, memory: cl.Buffer, at: int) -> None:
        pinned, send = self._next(data), super()._send
        if pinned is None:
            send(data, memory, at)
            return

        def take(part: slice) -> None:
            _copy_part(pinned, data, part)
            send(pinned[part], memory, at + part.start)

        _in_parts(data.size, take)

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
