"""A group's compiled kernels, and their launches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.workload import Stream, WorkingMemDescriptor, Workload
from twinfer.errors import BindingError
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device, Program
from twinfer_accel.execution.launcher import Binding, Compiled, Place
from twinfer_accel.execution.replay import BoundKernel, Repeatable
from twinfer_accel.execution.stream import OpenCLStream
from twinfer_accel.execution.watch import Watch
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.memory.emulated import create_buffer
from twinfer_accel.memory.extent import Extent
from twinfer_accel.memory.storage import buffer_of, storage_of


class OpenCLWorkload(Workload):
    """A group's kernels. Its constants are packed with them, and not read through handles."""

    def __init__(
        self,
        device: Device,
        group: KernelComponentGroup,
        parts: Sequence[Compiled],
        programs: Mapping[str, Program],
    ) -> None:
        super().__init__(group, [x for x in group.inputs if x not in group.context.constants])
        self.device = device
        self.parts = [(part, programs[part.built.name]) for part in parts]
        self.workspace_bytes = max((part.kernel.workspace_bytes for part in parts), default=0)

    def bind(self, descriptor: WorkingMemDescriptor, stream: Stream) -> Callable[[], None]:
        assert isinstance(stream, OpenCLStream)
        return Launch(self, descriptor, stream)


class Launch(Repeatable):
    """A workload's kernels with their arguments set, for one working memory."""

    def __init__(
        self, workload: OpenCLWorkload, descriptor: WorkingMemDescriptor, stream: OpenCLStream
    ) -> None:
        queue = stream.queue
        self.workload, self._descriptor, self._queue = workload, descriptor, queue
        self._device, self._backend = workload.device, workload.group.context.backend
        self._launchers = [part.launcher(program, queue) for part, program in workload.parts]
        self._flags = [stream.status.reserve(part.kernel.errors) for part, _ in workload.parts]
        self._checked = WorkingMemDescriptor()
        self._watch: Watch | None = None
        self._is_steady = False

    def __call__(self) -> None:
        watch, descriptor, checked = self._watch, self._descriptor, self._checked
        is_same = descriptor.inputs == checked.inputs and descriptor.outputs == checked.outputs
        self._is_steady = False
        if watch and is_same and self._backend.log is None:
            self._is_steady = watch.try_to_queue(self._enqueue)
        if not self._is_steady:
            self._bind_and_enqueue()

    def steady_kernels(self) -> list[BoundKernel] | None:
        if not self._is_steady:
            return None
        workload, checked = self.workload, self._checked
        handles = dict(zip(workload.inputs + workload.outputs, checked.inputs + checked.outputs))
        return [
            BoundKernel(
                launcher,
                [storage_of(handles[tensor]) for tensor in part.kernel.tensors],
                partial(self._binding, part.kernel, flags, handles),
            )
            for (part, _), launcher, flags in zip(workload.parts, self._launchers, self._flags)
        ]

    def _binding(
        self, kernel: Kernel, flags: Place | None, handles: Mapping[int, TensorHandle]
    ) -> Binding:
        places = {tensor: self._place(handles[tensor]) for tensor in kernel.tensors}
        read = [_bytes_of(handles[tensor]) for tensor in self.workload.inputs]
        written = [_bytes_of(handles[tensor]) for tensor in self.workload.outputs]
        if kernel.workspace_bytes:
            buffer, start, _ = self._workspace()
            written.append(buffer.host[start : start + kernel.workspace_bytes])
        return Binding(self._arguments(kernel, flags, places), read, written)

    def _arguments(
        self, kernel: Kernel, flags: Place | None, places: Mapping[int, Place]
    ) -> list[Place]:
        own = [places[tensor] for tensor in kernel.tensors]
        if flags:
            own.insert(0, flags)
        if kernel.workspace_bytes:
            own.insert(0, self._workspace())
        return own

    def _enqueue(self) -> None:
        for launcher in self._launchers:
            launcher.enqueue()

    def _bind_and_enqueue(self) -> None:
        workload, descriptor = self.workload, self._descriptor
        self._watch = None
        workload.require_layouts(descriptor)
        tensors = (*workload.inputs, *workload.outputs)
        handles = (*descriptor.inputs, *descriptor.outputs)
        places = dict(zip(tensors, map(self._place, handles)))
        buffers = {place.buffer for place in places.values()}
        written = {places[tensor].buffer for tensor in workload.outputs}
        for (part, _), launcher, flags in zip(workload.parts, self._launchers, self._flags):
            own = self._arguments(part.kernel, flags, places)
            buffers.update(place.buffer for place in own)
            if part.kernel.workspace_bytes:
                written.add(own[0].buffer)
            launcher.set_places(own)
        with ExitStack() as accesses:
            for buffer in sorted(buffers, key=lambda buffer: buffer.serial):
                accesses.enter_context(buffer.device_access(self._queue, buffer in written))
            self._enqueue()
        for part, program in workload.parts:
            program.keep(part.built.name)
        if self._device.reports:
            self._queue.finish()
            self._device.reports.require_none()
        else:
            self._checked = WorkingMemDescriptor([*descriptor.inputs], [*descriptor.outputs])
            self._watch = Watch(self._queue, map(storage_of, (*handles, *descriptor.workspace)))

    def _workspace(self) -> Place:
        handles = self._descriptor.workspace
        return self._place(handles[0]) if handles else self._unplanned_workspace

    @cached_property
    def _unplanned_workspace(self) -> Place:
        """For a workload that is bound by hand, outside any plan."""
        buffer = create_buffer(self._device, self.workload.workspace_bytes)
        return Place(buffer, offset=0, itemsize=1)

    def _place(self, handle: TensorHandle) -> Place:
        tensor = handle.get_tensor()
        memory, info = tensor.kernel_access(), tensor.info()
        if not self._backend.owns(memory.buffer):
            raise BindingError(f"{handle} is not on {self._backend}")
        offset = memory.offset + info.offset_first_element
        return Place(buffer_of(memory), offset, info.data_type.itemsize)


def _bytes_of(handle: TensorHandle) -> Array:
    tensor = handle.get_tensor()
    memory = tensor.kernel_access()
    extent = Extent(memory.offset, memory.offset + memory.size, tensor.info())
    return extent.of(buffer_of(memory).host)
