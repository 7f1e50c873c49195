"""The two ways in which a compiled kernel gets its arguments and is queued."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from twinfer.errors import ExecutionError
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device, Program, driver_errors
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.queue import Queue, TeamStep


class Place(NamedTuple):
    """Where a tensor's first element lies."""

    buffer: Buffer
    offset: int
    itemsize: int


class Launcher(ABC):
    """One kernel on one queue."""

    @abstractmethod
    def set_places(self, places: Sequence[Place]) -> None: ...

    @abstractmethod
    def enqueue(self) -> None: ...


class Compiled:
    """A kernel with its constants on the device."""

    def __init__(self, device: Device, kernel: Kernel, packed: Array) -> None:
        target = device.target
        if kernel.group_size > target.max_group or kernel.local_bytes > target.local_bytes:
            raise ExecutionError(
                f"a work-group of {kernel.group_size} with {kernel.local_bytes} bytes of local "
                f"memory exceeds the limits of {device.entry.name}"
            )
        self.kernel = kernel
        self._on_host = packed if target.is_cpu else None
        self._on_device: list[cl.Buffer] = []
        if packed.size and not target.is_cpu:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            with driver_errors(f"allocating {packed.size} bytes of weights"):
                self._on_device.append(cl.Buffer(device.context, flags, hostbuf=packed))

    def launcher(self, program: Program, queue: Queue) -> Launcher:
        if self._on_host is None:
            return _GridLauncher(self.kernel, program, self._on_device, queue)
        return _TeamLauncher(self.kernel, program, self._on_host, queue)


class _GridLauncher(Launcher):
    def __init__(
        self, kernel: Kernel, program: Program, constants: Sequence[cl.Buffer], queue: Queue
    ) -> None:
        self._constants, self._kernel = constants, program.kernel(kernel.name)
        self._launch = queue.flushed(), self._kernel, (kernel.items,), (kernel.group_size,)

    def set_places(self, places: Sequence[Place]) -> None:
        arguments: list[cl.Buffer | np.uint64] = [*self._constants]
        for buffer, offset, itemsize in places:
            arguments += [buffer.memory, np.uint64((buffer.origin + offset) // itemsize)]
        for index, argument in enumerate(arguments):
            self._kernel.set_arg(index, argument)

    def enqueue(self) -> None:
        cl.enqueue_nd_range_kernel(*self._launch)


class _TeamLauncher(Launcher):
    def __init__(self, kernel: Kernel, program: Program, constants: Array, queue: Queue) -> None:
        self._head = program.numbers[kernel.name], kernel.items
        self._step = TeamStep(program, (), constants)
        self._gather = queue.gathered.append

    def set_places(self, places: Sequence[Place]) -> None:
        step = self._step
        addresses = [step.constants.ctypes.data] if step.constants.size else []
        addresses += [place.buffer.host.ctypes.data + place.offset for place in places]
        words = (*self._head, len(self._head) + 1 + len(addresses), *addresses)
        if words != step.words:
            self._step = TeamStep(step.program, words, step.constants)

    def enqueue(self) -> None:
        self._gather(self._step)
