"""An in-order queue that gathers a CPU's steps, so that one job runs them all."""

import threading
from collections.abc import Sequence

import pyopencl as cl

from twinfer.errors import ExecutionError
from twinfer_accel.devices.device import Device
from twinfer_accel.devices.driver import Process, driver_errors
from twinfer_accel.devices.jobs import Job, TeamStep

_KEPT_JOBS = 8


class Queue:
    """A CPU's steps run on at most `threads` threads, by default one for each core."""

    def __init__(self, device: Device, threads: int | None = None) -> None:
        self.device = device
        with driver_errors("creating a queue"):
            self._queue = cl.CommandQueue(device.context)
        self._workers = min(threads or device.target.units, device.target.units)
        self.gathered: list[TeamStep] = []
        """Steps that run before whatever is enqueued next."""
        self._jobs: dict[tuple[TeamStep, ...], Job] = {}
        self._flushing = threading.RLock()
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
            with driver_errors(f"allocating {size} bytes of workspace"):
                self._workspace = cl.Buffer(self.device.context, cl.mem_flags.READ_WRITE, size)
        return self._workspace

    def job(self, steps: Sequence[TeamStep]) -> Job:
        return Job(steps, self._workers, self.device.crew, self._queue)

    def flushed(self) -> cl.CommandQueue:
        """The driver's queue, once all gathered steps have run."""
        with self._flushing:
            if steps := tuple(self.gathered):
                del self.gathered[: len(steps)]
                if steps not in self._jobs:
                    if len(self._jobs) >= _KEPT_JOBS:
                        del self._jobs[next(iter(self._jobs))]
                    self._jobs[steps] = self.job(steps)
                self._jobs[steps].run()
        return self._queue

    def finish(self) -> None:
        if Process.is_forked and not self.gathered:
            return
        try:
            self.flushed().finish()
        except cl.Error as error:
            raise ExecutionError(f"the device failed: {error}") from error
