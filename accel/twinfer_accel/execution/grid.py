"""On a GPU, a kernel is a launch of its own, unless it is a member of a chain."""

import operator
from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np
import pyopencl as cl

from twinfer.backends.weights import Weights
from twinfer.errors import ExecutionError
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device, Program, driver_errors
from twinfer_accel.execution import direct
from twinfer_accel.execution.launcher import Compiled, Launcher, Place
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.memory.queue import Queue

binding_order: ContextVar[list["GridLauncher"] | None] = ContextVar("binding_order", default=None)
"""If set, each launcher adds itself when it gets its arguments."""


class GridKernel(Compiled):
    def __init__(self, device: Device, kernel: Kernel, packed: Array, weights: Weights) -> None:
        target = device.target
        if kernel.group_size > target.max_group or kernel.local_bytes > target.local_bytes:
            raise ExecutionError(
                f"a work-group of {kernel.group_size} with {kernel.local_bytes} bytes of local "
                f"memory exceeds the limits of {device.entry.name}"
            )
        super().__init__(kernel)
        self.device = device
        self.constants = weights.share(
            packed, device, lambda x: _on_device(device, x, cl.mem_flags.READ_ONLY, "weights")
        )

    def launcher(self, program: Program, queue: Queue) -> Launcher:
        return GridLauncher(self, program, queue)


class Launchable:
    """A built kernel with arguments of its own."""

    def __init__(self, kernel: Kernel, program: Program, queue: cl.CommandQueue) -> None:
        self._kernel, self._bound, self.queue = kernel, program.kernel(kernel.name), queue
        self.resize(kernel.items)

    def resize(self, items: int) -> None:
        self._grid = (items,), (self._kernel.group_size,), (self._kernel.first_item,)
        self._launch_directly = direct.launch(self.queue, self._bound, *self._grid)

    def set_arguments(self, arguments: Sequence[cl.Buffer | np.uint64 | None]) -> None:
        for index, argument in enumerate(arguments):
            self._bound.set_arg(index, argument)

    def enqueue(self) -> None:
        if self._launch_directly() != cl.status_code.SUCCESS:
            self.enqueue_on(self.queue)

    def enqueue_on(self, queue: cl.CommandQueue) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self._bound, *self._grid)


class GridLauncher(Launcher):
    def __init__(self, compiled: GridKernel, program: Program, queue: Queue) -> None:
        self.kernel, self._device = compiled.kernel, compiled.device
        zeros = np.zeros(self.kernel.scratch_bytes, np.uint8)
        scratch = _on_device(self._device, zeros, cl.mem_flags.READ_WRITE, "scratch")
        self.own, self.queue = [*compiled.constants, *scratch], queue.flushed()
        self._is_aligned = True
        self.launch = self._launchable(program)

    def _launchable(self, program: Program) -> Launchable:
        return Launchable(self.kernel, program, self.queue)

    def _take_unaligned(self) -> None:
        slower = self.kernel.unaligned()
        program = self._device.build([slower])[slower.name]
        limit = program.largest_group(slower.name)
        if slower.group_size > limit:
            raise ExecutionError(
                f"for tensors that start anywhere, {self._device.entry.name} allows this kernel a "
                f"work-group of {limit}, but it needs {slower.group_size}; import the tensors at "
                f"multiples of {max(slower.aligned)} bytes"
            )
        self.launch, self._is_aligned = Launchable(slower, program, self.queue), False

    def set_places(self, places: Sequence[Place]) -> None:
        starts = [place.buffer.origin + place.offset for place in places]
        if self._is_aligned and any(map(operator.mod, starts, self.kernel.aligned)):
            self._take_unaligned()
        self._set_arguments(places)
        if (order := binding_order.get()) is not None:
            order.append(self)

    def _set_arguments(self, places: Sequence[Place]) -> None:
        arguments: list[cl.Buffer | np.uint64] = [*self.own]
        for buffer, offset, itemsize in places:
            arguments += [buffer.memory, np.uint64((buffer.origin + offset) // itemsize)]
        self.launch.set_arguments(arguments)

    def enqueue(self) -> None:
        self.launch.enqueue()


def _on_device(device: Device, array: Array, access: int, what: str) -> list[cl.Buffer]:
    """A copy of the array, unless it is empty."""
    if not array.size:
        return []
    device.require_allocatable(array.size, what)
    with driver_errors(f"allocating {array.size} bytes of {what}"):
        return [cl.Buffer(device.context, access | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)]
