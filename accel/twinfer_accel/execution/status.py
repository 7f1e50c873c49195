"""How a stream's kernels report operands that have no result."""

import copy
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from twinfer.errors import OperandError
from twinfer_accel.devices.driver import driver_errors
from twinfer_accel.execution.launcher import Place
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.pinned import pinned_array
from twinfer_accel.memory.queue import Queue

_PAGE_FLAGS = 4096


class _Page:
    """A byte on the device for each of `errors`, and the host's copy of those bytes."""

    def __init__(self, queue: Queue) -> None:
        device = queue.device
        self.errors: list[OperandError] = []
        self.buffer = Buffer(device, _PAGE_FLAGS)
        self.flags = self.buffer.host
        if not device.shares_host_memory:
            pinned = pinned_array(device, self.flags)
            self.flags = self.flags if pinned is None else pinned


class Status:
    """A flag for each check of each kernel that is bound to `queue`, in the order of binding.

    A stream whose kernels have no checks has no flags, and never asks the device for any.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._pages: list[_Page] = []

    def reserve(self, errors: Sequence[OperandError]) -> Place | None:
        """The place of a kernel's flags, one for each of `errors`, if there are any."""
        if not errors:
            return None
        if not self._pages or len(self._pages[-1].errors) + len(errors) > _PAGE_FLAGS:
            self._pages.append(_Page(self._queue))
        page = self._pages[-1]
        place = Place(page.buffer, offset=len(page.errors), itemsize=1)
        page.errors += errors
        return place

    def fetch(self) -> list[cl.Event]:
        """Queue a copy of the flags behind the kernels, so that one wait serves both."""
        if not self._pages or self._queue.device.shares_host_memory:
            return []
        with driver_errors("reading the kernels' status"):
            queue = self._queue.flushed()
            return [
                cl.enqueue_copy(
                    queue, page.flags[: len(page.errors)], page.buffer.memory, is_blocking=False
                )
                for page in self._pages
            ]

    def require_clear(self) -> None:
        """Once the queue has finished: raise the error of the first flag that is set."""
        for page in self._pages:
            first = page.flags[: len(page.errors)].tobytes().find(1)
            if first >= 0:
                self._clear()
                raise copy.copy(page.errors[first])

    def _clear(self) -> None:
        zeros = np.zeros(_PAGE_FLAGS, np.uint8)
        for page in self._pages:
            page.flags[:] = 0
            if not self._queue.device.shares_host_memory:
                with driver_errors("clearing the kernels' status"):
                    cl.enqueue_copy(self._queue.flushed(), page.buffer.memory, zeros)
