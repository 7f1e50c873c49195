"""An open device: its context, its limits and the programs built for it."""

import itertools
import threading
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices import linker, oclgrind
from twinfer_accel.devices.compiler import Compiler
from twinfer_accel.devices.discovery import DeviceEntry, candidates
from twinfer_accel.devices.driver import Process, driver_errors
from twinfer_accel.devices.program import Program
from twinfer_accel.devices.targets import target_of
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.program import distinct, program_source

__all__ = ["Device", "Program", "driver_errors", "open_device", "open_entry"]

PHONE_ALLOCATION = 256 * 2**20

_KERNELS_PER_PROGRAM = 128
"""A program costs PoCL 0.3 s before its first kernel, and each kernel more as it grows."""
_BYTES_PER_BUILDER = 80_000
"""Less source than this does not pay for another process."""
_KEPT_PROGRAMS = 256


class Device:
    def __init__(self, entry: DeviceEntry) -> None:
        self.entry = entry
        handle = entry.handle
        self.reports = oclgrind.Reports() if entry.kind == "oclgrind" else None
        with driver_errors(f"opening {entry.name}"):
            self.context = cl.Context([handle])
            self.queue = cl.CommandQueue(self.context)
        self.is_emulated = entry.kind == "emulated"
        self.max_allocation = PHONE_ALLOCATION if self.is_emulated else handle.max_mem_alloc_size
        self.target = target_of(entry, self.context)
        self.shares_host_memory = self.target.is_cpu
        self.epoch = object()
        """Replaced whenever a tensor changes state, so that a launch knows to look again."""
        self.compiler = Compiler(entry, self.queue, self.target.is_cpu)
        self._programs: dict[tuple[str, ...], Program] = {}
        self._building = threading.Lock()

    def build(self, kernels: Sequence[Kernel]) -> dict[str, Program]:
        """The program of each kernel, by name. Equal kernels compile once."""
        parts = _shares(distinct(kernels), self.compiler.builders)
        shares = {tuple(kernel.name for kernel in share): share for share in parts}
        Process.require_unforked()
        with self._building:
            missing = (names for names in shares if names not in self._programs)
            sources = {names: program_source(shares[names], self.target) for names in missing}
            self._programs.update(self.compiler.programs(sources))
            used = {names: self._programs.pop(names) for names in shares}
            self._programs.update(used)
            while len(self._programs) > _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return {name: program for names, program in used.items() for name in names}

    def try_a_kernel(self) -> None:
        """Raise `DeviceError` unless the device can compile and run."""
        source = (
            "__kernel void square(__global int *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }"
        )
        if self.entry.is_pocl:
            linker.require(self.entry)
        values = np.arange(4, dtype=np.int32)
        with driver_errors("running a trial kernel"):
            memory = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
            cl.Kernel(self.compiler.from_source(source), "square")(self.queue, (4,), (1,), memory)
            cl.enqueue_copy(self.queue, values, memory)
        if values.tolist() != [0, 1, 4, 9]:
            raise DeviceError(f"a trial kernel gave {values.tolist()} instead of [0, 1, 4, 9]")


def _shares(kernels: Sequence[Kernel], builders: int) -> list[Sequence[Kernel]]:
    """Consecutive kernels for each program, with about as much source in each."""
    sizes = [len(kernel.signature_and_body) for kernel in kernels]
    total = sum(sizes)
    count = max(min(total // _BYTES_PER_BUILDER, builders), 1)
    starts = itertools.accumulate(sizes, initial=0)
    parts: list[list[Kernel]] = [[] for _ in range(count)]
    for kernel, size, start in zip(kernels, sizes, starts):
        parts[(start + size // 2) * count // total].append(kernel)
    return [
        part[first : first + _KERNELS_PER_PROGRAM]
        for part in parts
        for first in range(0, len(part), _KERNELS_PER_PROGRAM)
    ]


_open: dict[DeviceEntry, Device] = {}
_opening = threading.Lock()


def open_entry(entry: DeviceEntry) -> Device:
    """Each device is opened once in a process."""
    with _opening:
        if entry not in _open:
            _open[entry] = Device(entry)
        return _open[entry]


def open_device(choice: str | int | None) -> Device:
    """The first device that `choice` may mean and that opens."""
    failures = []
    for entry in candidates(choice):
        try:
            return open_entry(entry)
        except DeviceError as error:
            failures.append(str(error))
    raise DeviceError("; ".join(failures))
