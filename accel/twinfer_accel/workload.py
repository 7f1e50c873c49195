"""A group's compiled kernels, and their launches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from twinfer.backends.workload import Stream, WorkingMemDescriptor, Workload
from twinfer.errors import BindingError
from twinfer.fusion.stream import KernelComponentGroup
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device, Program
from twinfer_accel.kernels.generate import generate
from twinfer_accel.launchers.base import Compiled, Place
from twinfer_accel.launchers.grid import GridKernel
from twinfer_accel.launchers.team import TeamKernel
from twinfer_accel.memory.queue import Queue
from twinfer_accel.memory.storage import buffer_of
from twinfer_accel.memory.stream import OpenCLStream


def build_workloads(
    device: Device, groups: Sequence[KernelComponentGroup]
) -> list["OpenCLWorkload"]:
    kind = TeamKernel if device.target.is_cpu else GridKernel
    parts = [
        [kind(device, kernel, packed) for kernel, packed in generate(group, device.target)]
        for group in groups
    ]
    programs = device.build([part.kernel for own in parts for part in own])
    return [OpenCLWorkload(device, group, own, programs) for group, own in zip(groups, parts)]


class OpenCLWorkload(Workload):
    """Its constants are packed with its kernels, so it reads none through a handle."""

    def __init__(
        self,
        device: Device,
        group: KernelComponentGroup,
        parts: Sequence[Compiled],
        programs: Mapping[str, Program],
    ) -> None:
        super().__init__(group, [x for x in group.inputs if x not in group.context.constants])
        self.device = device
        self.parts = [(part, programs[part.kernel.name]) for part in parts]

    def bind(self, descriptor: WorkingMemDescriptor, stream: Stream) -> Callable[[], None]:
        assert isinstance(stream, OpenCLStream)
        return Launch(self, descriptor, stream.queue).run


class Launch:
    """A workload's kernels with their arguments set, for one working memory."""

    def __init__(
        self, workload: OpenCLWorkload, descriptor: WorkingMemDescriptor, queue: Queue
    ) -> None:
        self._workload, self._descriptor, self._queue = workload, descriptor, queue
        self._device, self._backend = workload.device, workload.group.context.backend
        self._launchers = [part.launcher(program, queue) for part, program in workload.parts]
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
        for launcher in self._launchers:
            launcher.enqueue()

    def _bind_and_enqueue(self) -> None:
        workload, descriptor, epoch = self._workload, self._descriptor, self._device.epoch
        self._epoch = None
        workload.require_layouts(descriptor)
        tensors = (*workload.inputs, *workload.outputs)
        places = dict(zip(tensors, map(self._place, (*descriptor.inputs, *descriptor.outputs))))
        for (part, _), launcher in zip(workload.parts, self._launchers):
            launcher.set_places([places[tensor] for tensor in part.kernel.tensors])
        written = {places[tensor].buffer for tensor in workload.outputs}
        buffers = {place.buffer for place in places.values()}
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

    def _place(self, handle: TensorHandle) -> Place:
        tensor = handle.get_tensor()
        memory, info = tensor.kernel_access(), tensor.info()
        if not self._backend.owns(memory.buffer):
            raise BindingError(f"{handle} is not on {self._backend}")
        offset = memory.offset + info.offset_first_element
        return Place(buffer_of(memory), offset, info.data_type.itemsize)
