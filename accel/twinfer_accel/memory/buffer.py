"""A device buffer, and the one counted driver map that all its tensors share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from twinfer.graph.types import Array
from twinfer.tensors.storage import DeviceBuffer
from twinfer_accel.devices.device import Device, driver_errors
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.memory.extent import Extent
from twinfer_accel.memory.queue import Queue


class Buffer(DeviceBuffer):
    """Device memory, and the bytes `host` in which every mapped view lies.

    A view therefore keeps its memory alive and can never dangle. A CPU device works in `host`
    itself. Any other never sees it: a map copies its own extent there, and its unmap copies just
    that back. So the driver's map, which moves whole ranges, can be closed and opened again
    while other threads write to their views. That is needed since OpenCL forbids overlapping
    write maps, and kernels on a mapped buffer, while the interfaces allow both on disjoint regions.
    """

    origin = 0
    """The offset of byte 0 in `memory`."""

    def __init__(self, device: Device, size: int, imported: Array | None = None) -> None:
        super().__init__(size)
        self._queues: set[Queue] = set()
        device.require_allocatable(size, "tensors")
        self.device = device
        self.host = imported if imported is not None and size else aligned_bytes(max(size, 1))
        self.is_mirror = imported is not None and not device.shares_host_memory
        """Whether the device holds a copy of caller memory, which the caller may change."""
        self.lock = threading.RLock()
        """Held around each use, since threads may work on disjoint regions of one buffer."""
        self.open_maps = 0
        self._viewed: set[Extent] = set()
        """The maps that have been waited for. Their bytes of `host` are their holders' alone."""
        self._device_is_newer = False
        self._range = (0, 0)
        self._mapping: Any = None
        self._arrival: cl.Event | None = None
        backing = self._backing()
        with driver_errors(f"allocating {size} bytes"):
            self.memory = cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=backing)

    def _backing(self) -> Array:
        return self.host if self.device.shares_host_memory else aligned_bytes(self.host.size)

    def driver_maps(self) -> int | None:
        return self.memory.map_count if self.device.counts_maps else None

    def open(self, extent: Extent) -> None:
        """Begin to map, after all queued work. `wait` completes it."""
        start, stop = extent.start, extent.stop
        if self.is_mirror:
            start, stop = 0, self.host.size
        elif start == stop:
            start, stop = 0, 1
        with driver_errors("mapping a buffer"):
            if not self.open_maps:
                self._map(start, stop)
            elif start < self._range[0] or stop > self._range[1]:
                self._unmap()
                self._map(min(start, self._range[0]), max(stop, self._range[1]))
        self.open_maps += 1

    def wait(self, extent: Extent) -> None:
        if extent in self._viewed:
            return
        self._await_mapping()
        if self.is_mirror:
            self._update_caller_memory()
        elif not self.device.shares_host_memory:
            self._fetch(extent)
        self._viewed.add(extent)

    def close(self, extent: Extent) -> None:
        """End a map, and publish what was written to its extent."""
        self._await_mapping()
        if self.is_mirror:
            self._update_caller_memory()
        elif extent in self._viewed and not self.device.shares_host_memory:
            np.copyto(extent.of(self._mapping, self._range[0]), extent.of(self.host))
        self._viewed.discard(extent)
        self.open_maps -= 1
        if not self.open_maps:
            with driver_errors("unmapping a buffer"):
                self._unmap()

    @contextmanager
    def device_access(self, queue: Queue, writes: bool) -> Iterator[None]:
        """Hold the buffer, unmapped and up to date, around a command on `queue`."""
        with self.lock:
            self._queues.add(queue)
            if self.open_maps:
                self._unmap()
            if self.is_mirror and not self._device_is_newer:
                cl.enqueue_copy(queue.flushed(), self.memory, self.host, dst_offset=self.origin)
            try:
                yield
            finally:
                self._device_is_newer |= writes and self.is_mirror
                if self.open_maps:
                    self._map(*self._range)

    @property
    def is_ready(self) -> bool:
        """Whether `device_access` has nothing to do, for a queue that it has seen."""
        return not (self.open_maps or self.is_mirror)

    def settle(self) -> None:
        """Finish all work on the buffer, and leave the results in caller memory."""
        with self.lock:
            if self._device_is_newer:
                whole = Extent(0, self.size)
                self.open(whole)
                self.close(whole)
        for queue in tuple(self._queues):
            queue.finish()

    def __del__(self) -> None:
        # A CPU device works in `host` itself, which must outlive the queued kernels.
        for queue in getattr(self, "_queues", ()):
            queue.finish()

    def _fetch(self, extent: Extent) -> None:
        """Copy an extent from the driver's map to `host`, around the views that are in use."""
        arrived = extent.of(self._mapping, self._range[0])
        np.copyto(extent.of(self.host), arrived, where=extent.apart_from(self._viewed))

    def _update_caller_memory(self) -> None:
        """Afterwards `host` holds all the newest bytes, and the next kernel uploads them."""
        if self._device_is_newer:
            self._fetch(Extent(0, self.size))
            self._device_is_newer = False

    def _map(self, start: int, stop: int) -> None:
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
        self._range = start, stop

    def _await_mapping(self) -> None:
        if self._arrival is not None:
            with driver_errors("waiting for a map"):
                self._arrival.wait()
            self._arrival = None

    def _unmap(self) -> None:
        self._await_mapping()
        self.device.unmap(self.memory, self._mapping)
        self._mapping = None
