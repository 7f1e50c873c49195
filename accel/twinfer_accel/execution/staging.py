"""Copies to and from a discrete GPU by way of pinned memory, which it reads at full speed."""

import contextlib
import functools
import os
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device
from twinfer_accel.execution.stream import OpenCLStream
from twinfer_accel.memory.pinned import pinned_array

_LARGEST = 256 * 2**20
"""Pinned pages cannot be swapped out, so a larger array is left to the driver."""
_PART = 2**20
_COPIERS = min(os.cpu_count() or 1, 8)
"""One core copies more slowly than the bus."""


@functools.cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_COPIERS - 1, "twinfer-copy")


def _copy(target: Array, source: Array) -> None:
    parts = min(source.nbytes // _PART, _COPIERS)
    if parts < 2 or not (source.flags.c_contiguous and target.flags.c_contiguous):
        target[...] = source
        return
    pairs = list(zip(*(np.array_split(x.reshape(-1), parts) for x in (target, source))))
    pending: list[Future[None]] = []
    # Once the main thread has ended, an executor takes no more work.
    with contextlib.suppress(RuntimeError):
        for pair in pairs[:-1]:
            pending.append(_copiers().submit(np.copyto, *pair))
    for pair in pairs[len(pending) :]:
        np.copyto(*pair)
    for future in pending:
        future.result()


class StagedStream(OpenCLStream):
    """Copies through pinned arrays.

    The n-th copy after a `finish` uses the n-th pinned array, so a repeated run makes none.
    """

    def __init__(self, device: Device, threads: int | None = None) -> None:
        super().__init__(device, threads)
        self._pinned: dict[int, Array] = {}
        self._used = 0
        self._arriving: list[tuple[Array, Array]] = []

    def upload(self, handle: TensorHandle, array: Array) -> None:
        if (pinned := self._next(array)) is not None:
            _copy(pinned, array)
        super().upload(handle, array if pinned is None else pinned)

    def download(self, handle: TensorHandle, array: Array) -> None:
        pinned = self._next(array)
        super().download(handle, array if pinned is None else pinned)
        if pinned is not None:
            self._arriving.append((array, pinned))

    def finish(self) -> None:
        arrived, self._arriving, self._used = self._arriving, [], 0
        super().finish()
        for array, pinned in arrived:
            _copy(array, pinned)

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
