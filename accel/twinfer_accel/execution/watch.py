"""Tells cheaply whether launches that were bound earlier may still be queued."""

import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.emulated import EmulatedBuffer
from twinfer_accel.memory.queue import Queue
from twinfer_accel.memory.storage import OpenCLStorage, buffer_of

_version = operator.attrgetter("version")


class Watch:
    """Watches the storages of some tensors for launches on `queue`. It keeps no buffer alive."""

    def __init__(self, queue: Queue, storages: Iterable[OpenCLStorage]) -> None:
        self._storages = list(dict.fromkeys(storages))
        self._queue, self._device, self._epoch = queue, queue.device, object()
        self._versions = list(map(_version, self._storages))
        by_buffer = {x.memory.buffer.serial: x for x in self._storages if x.memory}
        self._one_in_each_buffer = [by_buffer[serial] for serial in sorted(by_buffer)]
        self._locks = [buffer.lock for buffer in self._buffers()]

    def holds(self) -> bool:
        """Whether each tensor still has the bytes that it had, and no buffer is mapped."""
        epoch = self._device.epoch
        if epoch is self._epoch:
            return True
        if list(map(_version, self._storages)) != self._versions:
            return False
        if not all(buffer.is_ready for buffer in self._buffers()):
            return False
        self._epoch = epoch
        return True

    def try_to_queue(self, enqueue: Callable[[], None]) -> bool:
        """Call `enqueue` if the watch holds, and return whether it did.

        Meanwhile no thread can map the buffers. A map that came between two kernels would, at its
        unmap, write old bytes over the results of the second.
        """
        held = []
        try:
            # An `ExitStack` would take longer than a launch, for a model with many caches.
            for lock in self._locks:
                lock.acquire()
                held.append(lock)
            if not self.holds():
                return False
            if self._device.is_emulated:
                self._queue_checked(enqueue)
            else:
                enqueue()
        finally:
            for lock in held:
                lock.release()
        return True

    def _queue_checked(self, enqueue: Callable[[], None]) -> None:
        with ExitStack() as checks:
            for buffer in self._buffers():
                assert isinstance(buffer, EmulatedBuffer)
                checks.enter_context(buffer.checked(self._queue))
            enqueue()

    def _buffers(self) -> list[Buffer]:
        """In the order in which every thread locks them."""
        return [buffer_of(x.memory) for x in self._one_in_each_buffer if x.memory]
