"""An in-order queue that gathers a CPU's steps, so that one job runs them all."""

import functools
import threading
from collections.abc import Sequence

import pyopencl as cl

from twinfer_accel.devices.device import Device
from twinfer_accel.execution.cpu.jobs import Job, TeamStep, ThreadPool
from twinfer_accel.memory.queue import Queue

_KEPT_JOBS = 8


@functools.cache
def thread_pool_of(device: Device) -> ThreadPool:
    return ThreadPool(device.context)


class TeamQueue(Queue):
    """The steps run on at most `threads` threads, by default one for each core."""

    def __init__(self, device: Device, threads: int | None = None) -> None:
        super().__init__(device)
        self._workers = min(threads or device.target.units, device.target.units)
        self.gathered: list[TeamStep] = []
        """Steps that run before whatever is enqueued next."""
        self._jobs: dict[tuple[TeamStep, ...], Job] = {}
        self._flushing = threading.RLock()

    def job(self, steps: Sequence[TeamStep]) -> Job:
        return Job(steps, self._workers, thread_pool_of(self.device), self._queue)

    def flushed(self) -> cl.CommandQueue:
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
        if self.gathered:
            self.flushed()
        super().finish()
