"""A built program."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl

from twinfer_accel.devices.driver import driver_errors
from twinfer_accel.devices.machine_code import MachineCode
from twinfer_accel.devices.probe import takes_ptx
from twinfer_accel.kernels.cpu import team


class Program:
    """`keep` is told a kernel's name after a launch, and caches any code that the launch made."""

    def __init__(
        self,
        build: Callable[[], cl.Program],
        names: Sequence[str],
        keep: Callable[[str], None] = lambda name: None,
    ) -> None:
        self._build, self.keep = build, keep
        self.numbers = {name: number for number, name in enumerate(names)}
        """The position of each kernel in the source."""

    @cached_property
    def built(self) -> cl.Program:
        return self._build()

    def kernel(self, name: str) -> cl.Kernel:
        """A kernel object with arguments of its own."""
        with driver_errors("creating a kernel"):
            return cl.Kernel(self.built, name)

    def largest_group(self, name: str) -> int:
        with driver_errors("asking for a kernel's limits"):
            ask, device = self.kernel(name).get_work_group_info, self.built.devices[0]
            limit = ask(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            if takes_ptx(device):
                # This driver says 256 of every kernel, but fits each to the size that it requires.
                required: Any = ask(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device)
                limit = max(limit, required[0])
        assert isinstance(limit, int)
        return max(limit, 1)


class TeamProgram(Program):
    """A CPU's program. With its code from the cache, only a launch needs the driver's build."""

    code: MachineCode | None = None
    """What a caller can run itself."""

    def introduce(self, queue: cl.CommandQueue) -> None:
        """PoCL makes and loads the machine code at the first launch, which tells where it is."""
        addresses = np.zeros(2, np.uint64)
        kernel = self.kernel(team.NAME)
        with driver_errors("generating code"):
            memory = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=addresses)
            kernel.set_arg(0, memory)
            kernel.set_arg(1, np.int32(team.Task.INTRODUCE))
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
            cl.enqueue_copy(queue, addresses, memory)
        if addresses.any():
            self.code = MachineCode.around(addresses.tolist())
