"""A group's compiled kernels, and their launches."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import pyopencl as cl

from twinfer.backends.workload import Stream, WorkingMemDescriptor, Workload
from twinfer.errors import BindingError, ExecutionError
from twinfer.fusion.stream import KernelComponentGroup
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device, driver_errors
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.generate import generate
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.storage import buffer_of
from twinfer_accel.memory.stream import OpenCLStream


class OpenCLWorkload(Workload):
    """Its constants are packed into buffers of its own, so it reads none through a handle."""

    def __init__(self, device: Device, group: KernelComponentGroup) -> None:
        super().__init__(group, [x for x in group.inputs if x not in group.context.constants])
        self.device = device
        self.kernels: list[Kernel] = []
        self.constants: list[cl.Buffer | None] = []
        for kernel, packed in generate(group, device.target):
            _require_limits(kernel, device)
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            with driver_errors(f"allocating {packed.size} bytes of weights"):
                buffer = cl.Buffer(device.context, flags, hostbuf=packed) if packed.size else None
            self.kernels.append(kernel)
            self.constants.append(buffer)

    def bind(self, descriptor: WorkingMemDescriptor, stream: Stream) -> Callable[[], None]:
        assert isinstance(stream, OpenCLStream)
        return Launch(self, descriptor, stream.queue).run


def _require_limits(kernel: Kernel, device: Device) -> None:
    target = device.target
    if kernel.group_size > target.max_group or kernel.local_bytes > target.local_bytes:
        raise ExecutionError(
            f"a work-group of {kernel.group_size} with {kernel.local_bytes} bytes of local memory "
            f"exceeds the limits of {device.entry.name}"
        )


class Launch:
    """Kernel objects with their arguments set, for one working memory."""

    def __init__(
        self, workload: OpenCLWorkload, descriptor: WorkingMemDescriptor, queue: cl.CommandQueue
    ) -> None:
        self._workload, self._descriptor, self._queue = workload, descriptor, queue
        self._device, self._backend = workload.device, workload.group.context.backend
        self._launches = [
            (self._device.instantiate(kernel), (kernel.items,), (kernel.group_size,))
            for kernel in workload.kernels
        ]
        self._checked = WorkingMemDescriptor()
        self._epoch: object = None

    def run(self) -> None:
        descriptor, checked = self._descriptor, self._checked
        if (
            self._epoch is self._device.epoch
            and descriptor.inputs == checked.inputs
            and descriptor.outputs == checked.outputs
            and self._backend.log is None
        ):
            self._enqueue()
        else:
            self._bind_and_enqueue()

    def _enqueue(self) -> None:
        for kernel, items, group in self._launches:
            cl.enqueue_nd_range_kernel(self._queue, kernel, items, group)

    def _bind_and_enqueue(self) -> None:
        workload, descriptor, epoch = self._workload, self._descriptor, self._device.epoch
        self._epoch = None
        workload.require_layouts(descriptor)
        tensors = (*workload.inputs, *workload.outputs)
        places = dict(zip(tensors, map(self._place, (*descriptor.inputs, *descriptor.outputs))))
        for kernel, packed, launch in zip(workload.kernels, workload.constants, self._launches):
            arguments: list[cl.Buffer | np.uint64] = [] if packed is None else [packed]
            for buffer, offset in map(places.__getitem__, kernel.tensors):
                arguments += [buffer.memory, np.uint64(offset)]
            for index, argument in enumerate(arguments):
                launch[0].set_arg(index, argument)
        written = {places[tensor][0] for tensor in workload.outputs}
        buffers = {buffer for buffer, _ in places.values()}
        with ExitStack() as accesses:
            for buffer in sorted(buffers, key=lambda buffer: buffer.serial):
                accesses.enter_context(buffer.device_access(self._queue, buffer in written))
            self._enqueue()
        if self._device.reports:
            self._queue.finish()
            self._device.reports.require_none()
        elif all(buffer.is_ready for buffer in buffers):
            self._checked = WorkingMemDescriptor([*descriptor.inputs], [*descriptor.outputs])
            self._epoch = epoch

    def _place(self, handle: TensorHandle) -> tuple[Buffer, int]:
        """The buffer, and the offset of the first element in elements."""
        tensor = handle.get_tensor()
        memory, info = tensor.kernel_access(), tensor.info()
        if not self._backend.owns(memory.buffer):
            raise BindingError(f"{handle} is not on {self._backend}")
        buffer = buffer_of(memory)
        offset = buffer.origin + memory.offset + info.offset_first_element
        return buffer, offset // info.data_type.itemsize
