"""A command queue, with copies that need no map and no wait of their own."""

from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl

from twinfer.backends.workload import Replay, Stream
from twinfer.errors import ExecutionError
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device
from twinfer_accel.execution import replay
from twinfer_accel.execution.cpu.queue import TeamQueue
from twinfer_accel.execution.status import Status
from twinfer_accel.memory.copies import copy_elements
from twinfer_accel.memory.queue import Queue
from twinfer_accel.memory.storage import buffer_of


class OpenCLStream(Stream):
    def __init__(self, device: Device, threads: int | None = None) -> None:
        self.queue = TeamQueue(device, threads) if device.target.is_cpu else Queue(device)
        self.status = Status(self.queue)
        self._copies: list[cl.Event] = []
        """The copies under way. Dropping the event of one would wait for it."""

    def upload(self, handle: TensorHandle, array: Array) -> None:
        is_queued = self._copy(handle, np.ascontiguousarray(array), to_device=True)
        if not is_queued:
            super().upload(handle, array)

    def download(self, handle: TensorHandle, array: Array) -> None:
        is_queued = self._copy(handle, array, to_device=False)
        if not is_queued:
            super().download(handle, array)

    def copy(self, source: TensorHandle, target: TensorHandle) -> None:
        self._copies += copy_elements(self.queue, source, target)

    def finish(self) -> None:
        try:
            self._copies += self.status.fetch()
            self.queue.finish()
        finally:
            self._copies.clear()
        self.status.require_clear()

    def record(
        self,
        launches: Sequence[Callable[[], None]],
        inputs: Sequence[TensorHandle],
        outputs: Sequence[TensorHandle],
    ) -> Replay | None:
        return replay.record(self, self.queue, self.status, launches, inputs, outputs)

    def _copy(self, handle: TensorHandle, array: Array, to_device: bool) -> bool:
        """Queue a copy of the tensor's bytes, if they hold its elements and nothing else."""
        tensor = handle.get_tensor()
        held = tensor.storage.memory
        if not (held and held.size == array.nbytes > 0 and handle.get_parent() is None):
            return False
        if not array.flags.c_contiguous:
            return False
        memory = tensor.kernel_access()
        buffer = buffer_of(memory)
        if buffer.device.shares_host_memory:
            buffer.settle()
            ours = buffer.host[memory.offset : memory.offset + memory.size]
            theirs = array.reshape(-1).view(np.uint8)
            np.copyto(*((ours, theirs) if to_device else (theirs, ours)))
            return True
        move = self._send if to_device else self._fetch
        try:
            with buffer.device_access(self.queue, writes=to_device):
                move(array.reshape(-1).view(np.uint8), buffer.memory, buffer.origin + memory.offset)
        except cl.Error as error:
            raise ExecutionError(f"the device failed while copying {handle}: {error}") from error
        return True

    def _send(self, data: Array, memory: cl.Buffer, at: int) -> None:
        queue = self.queue.flushed()
        self._copies.append(cl.enqueue_copy(queue, memory, data, dst_offset=at, is_blocking=False))

    def _fetch(self, data: Array, memory: cl.Buffer, at: int) -> None:
        queue = self.queue.flushed()
        self._copies.append(cl.enqueue_copy(queue, data, memory, src_offset=at, is_blocking=False))
