"""An in-order queue that gathers a CPU's steps, so that one launch runs them all."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from twinfer.errors import ExecutionError
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device, Program
from twinfer_accel.kernels.cpu import team

_KEPT_LAUNCHES = 8


@dataclass(frozen=True, eq=False)
class TeamStep:
    program: Program
    words: tuple[int, ...]
    constants: Array
    """Held here because `words` has only their address."""


class _TeamLaunch:
    def __init__(self, device: Device, steps: Sequence[TeamStep]) -> None:
        workers = device.target.units
        words = np.array([word for step in steps for word in step.words], np.uint64)
        counters = np.zeros(team.LINE * (1 + len(steps) * (workers + 1)), np.int32)
        flags = cl.mem_flags.COPY_HOST_PTR
        self._arguments = (
            *(cl.Buffer(device.context, flags, hostbuf=array) for array in (words, counters)),
            *np.array([len(steps), workers], np.int32),
        )
        self._program, self._groups = steps[0].program, (workers * team.GROUPS_PER_WORKER,)

    def enqueue(self, queue: cl.CommandQueue, kernels: dict[Program, cl.Kernel]) -> None:
        if self._program not in kernels:
            kernels[self._program] = self._program.kernel(team.NAME)
        kernel = kernels[self._program]
        for index, argument in enumerate(self._arguments):
            kernel.set_arg(index, argument)
        cl.enqueue_nd_range_kernel(queue, kernel, self._groups, (1,))


class Queue:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._queue = cl.CommandQueue(device.context)
        self.gathered: list[TeamStep] = []
        """Steps that run before whatever is enqueued next."""
        self._running: list[tuple[TeamStep, ...]] = []
        self._launches: dict[tuple[TeamStep, ...], list[_TeamLaunch]] = {}
        self._kernels: dict[Program, cl.Kernel] = {}
        self._flushing = threading.RLock()

    def flushed(self) -> cl.CommandQueue:
        """The driver's queue, with all gathered steps on it."""
        with self._flushing:
            if steps := tuple(self.gathered):
                del self.gathered[: len(steps)]
                self._running.append(steps)
                for launch in self._launches.get(steps) or self._prepare(steps):
                    launch.enqueue(self._queue, self._kernels)
        return self._queue

    def finish(self) -> None:
        with self._flushing:
            try:
                self.flushed().finish()
            except cl.Error as error:
                raise ExecutionError(f"the device failed: {error}") from error
            self._running.clear()

    def _prepare(self, steps: tuple[TeamStep, ...]) -> list[_TeamLaunch]:
        if len(self._launches) >= _KEPT_LAUNCHES:
            del self._launches[next(iter(self._launches))]
        runs = itertools.groupby(steps, lambda step: step.program)
        self._launches[steps] = [_TeamLaunch(self._device, list(run)) for _, run in runs]
        return self._launches[steps]
