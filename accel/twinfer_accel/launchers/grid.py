"""On a GPU, each kernel is a launch of its own."""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from twinfer.errors import ExecutionError
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device, Program, driver_errors
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.launchers.base import Compiled, Launcher, Place
from twinfer_accel.memory.queue import Queue


class GridKernel(Compiled):
    def __init__(self, device: Device, kernel: Kernel, packed: Array) -> None:
        target = device.target
        if kernel.group_size > target.max_group or kernel.local_bytes > target.local_bytes:
            raise ExecutionError(
                f"a work-group of {kernel.group_size} with {kernel.local_bytes} bytes of local "
                f"memory exceeds the limits of {device.entry.name}"
            )
        super().__init__(kernel)
        self._constants: list[cl.Buffer] = []
        if packed.size:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            with driver_errors(f"allocating {packed.size} bytes of weights"):
                self._constants.append(cl.Buffer(device.context, flags, hostbuf=packed))

    def launcher(self, program: Program, queue: Queue) -> Launcher:
        return _GridLauncher(self.kernel, program, self._constants, queue)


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
