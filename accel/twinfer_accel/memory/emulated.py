"""A buffer under a GPU's rules, on a CPU device that would forgive their breach."""

from collections.abc import Iterator
from contextlib import contextmanager

from twinfer.errors import ExecutionError, StateError
from twinfer.graph.types import Array
from twinfer.tensors.storage import POISON
from twinfer_accel.devices.device import Device
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.queue import Queue

GUARD = 4096


class EmulatedBuffer(Buffer):
    """`host` is only a staging copy, and guard bytes surround the device's.

    A new buffer holds poison. So does the staging copy, from a map until it is waited for, and
    again after the unmap. A late write to the latest map's range is caught by the buffer's next
    use, and one to an earlier range when that is next mapped.
    """

    origin = GUARD

    def __init__(self, device: Device, size: int, imported: Array | None = None) -> None:
        super().__init__(device, size, imported)
        self._stale = self.host[:0]
        if not self.is_mirror:
            self.host[:] = POISON

    def _backing(self) -> Array:
        self._guarded = aligned_bytes(self.host.size + 2 * GUARD)
        self._guarded[:] = POISON
        return self._guarded

    @property
    def is_ready(self) -> bool:
        return False

    def open(self, start: int, stop: int) -> None:
        _require_no_late_write(self._stale)
        if not self.is_mirror:
            low, high = self._range if self.open_maps else (start, start)
            _require_no_late_write(self.host[start:low])
            _require_no_late_write(self.host[high:stop])
        super().open(start, stop)

    def close(self) -> None:
        super().close()
        if not self.open_maps and not self.is_mirror:
            self._stale = self._staging()
            self._stale[:] = POISON

    @contextmanager
    def device_access(self, queue: Queue, writes: bool) -> Iterator[None]:
        with self.lock:
            _require_no_late_write(self._stale)
            with super().device_access(queue, writes):
                yield
        queue.finish()
        for guard, side in (self._guarded[:GUARD], "before"), (self._guarded[-GUARD:], "after"):
            if (guard != POISON).any():
                guard[:] = POISON
                raise ExecutionError(f"a kernel wrote {side} its buffer of {self.size} bytes")

    def _map(self, start: int, stop: int) -> None:
        super()._map(start, stop)
        self._stale = self.host[:0]
        if not self.is_mirror:
            self._staging()[:] = POISON


def _require_no_late_write(staging: Array) -> None:
    if staging.min(initial=POISON) != POISON:
        staging[:] = POISON
        raise StateError("the host wrote through a view after its unmap(), so the write is lost")


def create_buffer(device: Device, size: int, imported: Array | None = None) -> Buffer:
    return (EmulatedBuffer if device.is_emulated else Buffer)(device, size, imported)
