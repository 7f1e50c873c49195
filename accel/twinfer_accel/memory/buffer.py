"""A device buffer, and the one counted driver map that all its tensors share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer.graph.types import Array
from twinfer.tensors.storage import DeviceBuffer
from twinfer_accel.devices.device import Device, driver_errors
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.memory.queue import Queue


class Buffer(DeviceBuffer):
    """Every map lands in `host`: it is the buffer's host pointer, or else the map is copied there.

    A view therefore keeps its memory alive and can never dangle. It also stays in place when
    the map is closed and opened again: OpenCL forbids overlapping write maps, and kernels on
    a mapped buffer, while the interfaces allow both on disjoint regions.
    """

    origin = 0
    """The offset of byte 0 in `memory`."""

    def __init__(self, device: Device, size: int, imported: Array | None = None) -> None:
        super().__init__(size)
        self._queues: set[Queue] = set()
        if size > device.max_allocation:
            raise DeviceError(
                f"{size} bytes exceed the largest buffer of {device.entry.name}, "
                f"{device.max_allocation} bytes"
            )
        self.device = device
        self.host = imported if imported is not None and size else aligned_bytes(max(size, 1))
        self.is_mirror = imported is not None and not device.shares_host_memory
        """Whether the device holds a copy of caller memory, which the caller may change."""
        self.lock = threading.RLock()
        """Held around each use, since threads may work on disjoint regions of one buffer."""
        self.open_maps = 0
        self._device_is_newer = False
        self._range = (0, 0)
        self._mapping: Any = None
        self._arrival: cl.Event | None = None
        backing = self._backing()
        self._is_staged = backing is not self.host
        with driver_errors(f"allocating {size} bytes"):
            self.memory = cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=backing)

    def _backing(self) -> Array:
        """Caller memory may be misaligned, or overlap another buffer's, which OpenCL forbids."""
        return aligned_bytes(self.host.size) if self.is_mirror else self.host

    def _staging(self) -> Array:
        return self.host[slice(*self._range)]

    def driver_maps(self) -> int | None:
        if self.device.entry.kind == "oclgrind":
            return None
        return self.memory.map_count

    def open(self, start: int, stop: int) -> None:
        """Begin to map a range, after all queued work. `wait` completes it."""
        start, stop = (start, stop) if start < stop else (0, 1)
        with driver_errors("mapping a buffer"):
            if not self.open_maps:
                self._refresh(self.device.queue)
                self._map(start, stop)
            elif start < self._range[0] or stop > self._range[1]:
                self._unmap()
                self._map(min(start, self._range[0]), max(stop, self._range[1]))
                self.wait()
        self.open_maps += 1

    def wait(self) -> None:
        if self._arrival is not None:
            with driver_errors("waiting for a map"):
                self._arrival.wait()
            self._arrival = None
            if self._is_staged:
                self._staging()[:] = self._mapping

    def close(self) -> None:
        self.open_maps -= 1
        if not self.open_maps:
            with driver_errors("unmapping a buffer"):
                self._unmap()

    @contextmanager
    def device_access(self, queue: Queue, writes: bool) -> Iterator[None]:
        """Around a command on `queue` that uses this buffer."""
        with self.lock:
            self._queues.add(queue)
            if self.open_maps:
                self._unmap()
            if self.is_mirror:
                self._refresh(queue.flushed())
            try:
                yield
            finally:
                self._device_is_newer |= writes and self.is_mirror
                if self.open_maps:
                    self._map(*self._range)
                    self.wait()

    @property
    def is_ready(self) -> bool:
        """Whether `device_access` has nothing to do, for a queue that it has seen."""
        return not (self.open_maps or self.is_mirror)

    def settle(self) -> None:
        """Finish all work on the buffer, and leave the results in caller memory."""
        with self.lock:
            if self._device_is_newer:
                self.open(0, self.size)
                self.close()
        for queue in tuple(self._queues):
            queue.finish()

    def __del__(self) -> None:
        # A CPU device works in `host` itself, which must outlive the queued kernels.
        for queue in getattr(self, "_queues", ()):
            queue.finish()

    def _refresh(self, queue: cl.CommandQueue) -> None:
        if self.is_mirror and not self._device_is_newer:
            cl.enqueue_copy(queue, self.memory, self.host, dst_offset=self.origin)

    def _map(self, start: int, stop: int) -> None:
        if self.is_mirror:
            start, stop = 0, self.host.size
        queues = [queue.flushed() for queue in tuple(self._queues)]
        markers = [cl.enqueue_marker(queue) for queue in queues]
        for queue in queues:
            queue.flush()
        flags: Any = cl.map_flags.READ | cl.map_flags.WRITE
        self._mapping, self._arrival = cl.enqueue_map_buffer(
            self.device.queue,
            self.memory,
            flags,
            self.origin + start,
            (stop - start,),
            self.host.dtype,
            wait_for=markers,
            is_blocking=False,
        )
        self._range, self._device_is_newer = (start, stop), False

    def _unmap(self) -> None:
        self.wait()
        if self._is_staged:
            self._mapping[:] = self._staging()
        self._mapping.base.release(self.device.queue).wait()
        self._mapping = None
