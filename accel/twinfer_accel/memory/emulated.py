"""A buffer under a GPU's rules, on a CPU device that would forgive their breach."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from twinfer.errors import ExecutionError, StateError
from twinfer.graph.types import Array
from twinfer.tensors.storage import POISON
from twinfer_accel.devices.device import Device
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.extent import Extent
from twinfer_accel.memory.queue import Queue

GUARD = 4096


class EmulatedBuffer(Buffer):
    """Guard bytes surround the device's bytes, and poison fills whatever is not in use.

    A new buffer holds poison. So does a view until it is waited for, and again after the unmap.
    A late write to the latest view is caught by the buffer's next use, and one to an earlier view
    when its bytes are next mapped.
    """

    origin = GUARD

    def __init__(self, device: Device, size: int, imported: Array | None = None) -> None:
        super().__init__(device, size, imported)
        self._last_closed: Extent | None = None
        if not self.is_mirror:
            self.host[:] = POISON

    def _backing(self) -> Array:
        self._guarded = aligned_bytes(self.host.size + 2 * GUARD)
        self._guarded[:] = POISON
        return self._guarded

    def open(self, extent: Extent) -> None:
        if not self.is_mirror:
            self._require_no_late_write(self._last_closed)
            self._require_no_late_write(extent)
        super().open(extent)

    def close(self, extent: Extent) -> None:
        super().close(extent)
        if not self.is_mirror:
            self._poison(extent)
            self._last_closed = extent

    def wait(self, extent: Extent) -> None:
        super().wait(extent)
        self._last_closed = None

    @contextmanager
    def device_access(self, queue: Queue, writes: bool) -> Iterator[None]:
        with self.checked(queue), super().device_access(queue, writes):
            yield

    @contextmanager
    def checked(self, queue: Queue) -> Iterator[None]:
        """Look for late writes before the commands on `queue`, and at the guards after them."""
        with self.lock:
            self._require_no_late_write(self._last_closed)
            yield
        queue.finish()
        for guard, side in (self._guarded[:GUARD], "before"), (self._guarded[-GUARD:], "after"):
            if (guard != POISON).any():
                guard[:] = POISON
                raise ExecutionError(f"a kernel wrote {side} its buffer of {self.size} bytes")

    def _poison(self, extent: Extent) -> None:
        np.copyto(extent.of(self.host), POISON, where=extent.apart_from(self._viewed))

    def _require_no_late_write(self, extent: Extent | None) -> None:
        if extent is None:
            return
        is_unused = extent.apart_from(self._viewed)
        if extent.of(self.host).min(initial=POISON, where=is_unused) != POISON:
            self._poison(extent)
            raise StateError(
                "the host wrote through a view after its unmap(), so the write is lost"
            )


def create_buffer(device: Device, size: int, imported: Array | None = None) -> Buffer:
    kind = EmulatedBuffer if device.is_emulated else Buffer
    return kind(device, size, imported)
