"""An in-order command queue."""

import pyopencl as cl

from twinfer.errors import ExecutionError
from twinfer_accel.devices.device import Device
from twinfer_accel.devices.driver import Process, driver_errors
from twinfer_accel.memory.limits import require_allocatable


class Queue:
    def __init__(self, device: Device) -> None:
        self.device = device
        with driver_errors("creating a queue"):
            self._queue = cl.CommandQueue(device.context)
        self._workspace: cl.Buffer | None = None
        self._workspace_bytes = 0

    def reserve(self, size: int) -> None:
        """A kernel will need a workspace of `size` bytes."""
        if size > self._workspace_bytes:
            self._workspace, self._workspace_bytes = None, size

    def workspace(self) -> cl.Buffer:
        """Kernels run one after another, so one serves them all."""
        if self._workspace is None:
            size = self._workspace_bytes
            require_allocatable(self.device, size, "workspace")
            with driver_errors(f"allocating {size} bytes of workspace"):
                self._workspace = cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE, size)
        return self._workspace

    def flushed(self) -> cl.CommandQueue:
        """The driver's queue, once any work that this one holds back has been handed over."""
        return self._queue

    def finish(self) -> None:
        if Process.is_forked:
            return
        try:
            self.flushed().finish()
        except cl.Error as error:
            raise ExecutionError(f"the device failed: {error}") from error
