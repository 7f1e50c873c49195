"""On a CPU, each kernel is a step of the queue's team."""

from collections.abc import Sequence

from twinfer.backends.weights import Weights
from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device, Program
from twinfer_accel.devices.program import TeamProgram
from twinfer_accel.execution.cpu.jobs import TeamStep
from twinfer_accel.execution.cpu.queue import TeamQueue
from twinfer_accel.execution.launcher import Compiled, Launcher, Place
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.memory.queue import Queue


class TeamKernel(Compiled):
    def __init__(self, device: Device, kernel: Kernel, packed: Array, weights: Weights) -> None:
        super().__init__(kernel)
        self.constants = weights.share(packed, device, lambda first: first)

    def launcher(self, program: Program, queue: Queue) -> Launcher:
        assert isinstance(program, TeamProgram)
        assert isinstance(queue, TeamQueue)
        return TeamLauncher(self.kernel, program, self.constants, queue)


class TeamLauncher(Launcher):
    def __init__(
        self, kernel: Kernel, program: TeamProgram, constants: Array, queue: TeamQueue
    ) -> None:
        run_item = program.code.run_item if program.code else 0
        self._head = run_item, program.numbers[kernel.name], kernel.items
        arrays = [constants] if constants.size else []
        if kernel.scratch_bytes:
            arrays.append(aligned_bytes(kernel.scratch_bytes))
        self.step = TeamStep(program, (), arrays)
        self._gather = queue.gathered.append

    def set_places(self, places: Sequence[Place]) -> None:
        step = self.step
        addresses = [array.ctypes.data for array in step.arrays]
        addresses += [place.buffer.host.ctypes.data + place.offset for place in places]
        words = (*self._head, len(self._head) + 1 + len(addresses), *addresses)
        if words != step.words:
            self.step = TeamStep(step.program, words, step.arrays)

    def enqueue(self) -> None:
        self._gather(self.step)
