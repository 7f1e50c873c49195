"""Whole runs that are repeated without binding or checking each step."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.backends.workload import Replay, Stream
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.storage import Storage
from twinfer_accel.execution import chains
from twinfer_accel.execution.cpu.launcher import TeamLauncher
from twinfer_accel.execution.cpu.queue import TeamQueue
from twinfer_accel.execution.launcher import Binding, Launcher
from twinfer_accel.execution.status import Status
from twinfer_accel.execution.watch import Watch
from twinfer_accel.memory.queue import Queue
from twinfer_accel.memory.storage import OpenCLStorage, buffer_of, storage_of

_LENT_BYTES = 64 * 1024
"""Copying a smaller array takes less time than finding its address."""


class BoundKernel(NamedTuple):
    launcher: Launcher
    operands: Sequence[OpenCLStorage]
    """In the order of the kernel's tensors."""
    binding: Callable[[], Binding]


class Repeatable(ABC):
    """A launch that a replay can stand in for."""

    @abstractmethod
    def steady_kernels(self) -> Sequence[BoundKernel] | None:
        """Its kernels, if its latest run found their arguments already set."""


def record(
    stream: Stream,
    queue: Queue,
    status: Status,
    launches: Sequence[Callable[[], None]],
    inputs: Sequence[TensorHandle],
    outputs: Sequence[TensorHandle],
) -> Replay | None:
    kernels: list[BoundKernel] = []
    for launch in launches:
        if not isinstance(launch, Repeatable) or (steady := launch.steady_kernels()) is None:
            return None
        kernels += steady
    operands = [storage for kernel in kernels for storage in kernel.operands]
    watch = Watch(queue, [*operands, *map(storage_of, (*inputs, *outputs))])
    if isinstance(queue, TeamQueue):
        return _HostReplay(watch, queue, status, kernels, inputs, outputs)
    return _DeviceReplay(watch, stream, kernels, inputs, outputs)


class _DeviceReplay(Replay):
    def __init__(
        self,
        watch: Watch,
        stream: Stream,
        kernels: Sequence[BoundKernel],
        inputs: Sequence[TensorHandle],
        outputs: Sequence[TensorHandle],
    ) -> None:
        self._watch, self._stream, self._inputs, self._outputs = watch, stream, inputs, outputs
        self._launchers = [kernel.launcher for kernel in kernels]
        """They own the buffers that a chain's launch refers to."""
        self._enqueues = list(chains.joined(self._launchers, [x.binding for x in kernels]))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        stream = self._stream

        def enqueue_all() -> None:
            for handle, array in zip(self._inputs, inputs):
                stream.upload(handle, array)
            for enqueue in self._enqueues:
                enqueue()
            for handle, array in zip(self._outputs, outputs):
                stream.download(handle, array)

        try:
            return self._watch.try_to_queue(enqueue_all)
        finally:
            stream.finish()


class _Port:
    """An input or output in working memory, and the words of the steps that point into it."""

    def __init__(self, handle: TensorHandle, table: Array, words: Sequence[int]) -> None:
        tensor = handle.get_tensor()
        memory = tensor.kernel_access()
        data = buffer_of(memory).host[memory.offset : memory.offset + memory.size]
        self.elements = tensor.info().elements(data)
        is_whole = handle.get_parent() is None and self.elements.nbytes == memory.size
        self.may_borrow = bool(words) and is_whole and memory.size >= _LENT_BYTES
        self._table, self._words = table, np.array(words, np.intp)
        self._home = self._address = data.ctypes.data
        self._offsets = table[self._words] - np.uint64(self._home)

    def borrow(self, array: Array, borrowed: list[tuple[int, int]]) -> bool:
        """Point the steps at `array` if they can work in it, and else at working memory.

        `borrowed` collects the address ranges in use, which no other array may overlap.
        """
        start = array.ctypes.data
        stop, flags = start + array.nbytes, array.flags
        fits = flags.c_contiguous and flags.aligned
        for other_start, other_stop in borrowed:
            fits = fits and (stop <= other_start or other_stop <= start)
        address = start if fits else self._home
        if address != self._address:
            self._address = 0  # In case an interrupt comes between the next two lines.
            self._table[self._words] = self._offsets + address
            self._address = address
        if fits:
            borrowed.append((start, stop))
        return fits


class _HostReplay(Replay):
    """A CPU's steps read large inputs, and write large outputs, in the caller's own arrays."""

    def __init__(
        self,
        watch: Watch,
        queue: TeamQueue,
        status: Status,
        kernels: Sequence[BoundKernel],
        inputs: Sequence[TensorHandle],
        outputs: Sequence[TensorHandle],
    ) -> None:
        steps, end = [], 0
        words: defaultdict[Storage, list[int]] = defaultdict(list)
        for launcher, operands, _ in kernels:
            assert isinstance(launcher, TeamLauncher)
            steps.append(launcher.step)
            end += len(launcher.step.words)
            for word, storage in enumerate(operands, end - len(operands)):
                words[storage].append(word)
        for storage, bindings in Counter(map(storage_of, (*inputs, *outputs))).items():
            if bindings > 1:
                words[storage].clear()
        self._watch, self._status, self._job = watch, status, queue.job(steps)
        self._inputs, self._outputs = (
            [_Port(handle, self._job.table, words[storage_of(handle)]) for handle in side]
            for side in (inputs, outputs)
        )

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        if not self._watch.holds():
            return False
        borrowed: list[tuple[int, int]] = []
        copies = []
        for port, array in zip(self._inputs, inputs):
            if not (port.may_borrow and port.borrow(array, borrowed)):
                port.elements[...] = array
        for port, array in zip(self._outputs, outputs):
            if not (port.may_borrow and port.borrow(array, borrowed)):
                copies.append((port, array))
        try:
            self._job.run()
        finally:
            self._status.require_clear()
        for port, array in copies:
            array[...] = port.elements
        return True
