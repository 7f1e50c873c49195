"""A built program."""

import ctypes
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices.driver import driver_errors
from twinfer_accel.kernels.cpu import team


class Program:
    """`keep` is told a kernel's name after a launch, and caches any code that the launch made."""

    def __init__(
        self,
        built: cl.Program,
        names: Sequence[str],
        keep: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.built, self.keep = built, keep
        self.numbers = {name: number for number, name in enumerate(names)}
        """The position of each kernel in the source."""

    def kernel(self, name: str) -> cl.Kernel:
        """A kernel object with arguments of its own."""
        with driver_errors("creating a kernel"):
            return cl.Kernel(self.built, name)


class TeamProgram(Program):
    """A CPU's program. PoCL loads its machine code at the first launch, which is made here."""

    def __init__(self, built: cl.Program, names: Sequence[str], queue: cl.CommandQueue) -> None:
        super().__init__(built, names)
        addresses = np.zeros(2, np.uint64)
        kernel = self.kernel(team.NAME)
        with driver_errors("generating code"):
            memory = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=addresses)
            kernel.set_arg(0, memory)
            kernel.set_arg(1, np.int32(team.Task.INTRODUCE))
            cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
            cl.enqueue_copy(queue, addresses, memory)
        lead, self.run_item = map(int, addresses)
        self.lead: Callable[[ctypes.c_void_p], None] | None = None
        """Does the job at an address, on the calling thread and whichever helpers come."""
        if lead:
            self._keep_loaded(lead)
            self.lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lead)

    def _keep_loaded(self, address: int) -> None:
        """PoCL unloads the code that it has launched least recently."""
        loader, found = ctypes.CDLL(None), (ctypes.c_void_p * 4)()
        if not (loader.dladdr(ctypes.c_void_p(address), found) and found[0]):
            raise DeviceError("PoCL has put a kernel's code outside any library")
        loader.dlopen.restype = ctypes.c_void_p
        lazy_and_loaded = 0x1 | 0x4
        if not (library := loader.dlopen(ctypes.c_void_p(found[0]), lazy_and_loaded)):
            raise DeviceError("PoCL has unloaded a kernel's code")
        release = weakref.finalize(self, loader.dlclose, ctypes.c_void_p(library))
        release.atexit = False
