"""An in-order command queue."""

import pyopencl as cl

from twinfer.errors import ExecutionError
from twinfer_accel.devices.device import Device
from twinfer_accel.devices.driver import Process, driver_errors


class Queue:
    def __init__(self, device: Device) -> None:
        self.device = device
        with driver_errors("creating a queue"):
            self._queue = cl.CommandQueue(device.context)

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
