"""An open device: its context, its limits and the programs built for it."""

import itertools
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices import linker, oclgrind, trials
from twinfer_accel.devices.compiler import Compiler
from twinfer_accel.devices.discovery import DeviceEntry, candidates
from twinfer_accel.devices.driver import Process, driver_errors
from twinfer_accel.devices.program import Program
from twinfer_accel.devices.targets import target_of
from twinfer_accel.devices.trials import Way
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.program import distinct, program_source
from twinfer_accel.kernels.scalars import UCHAR

__all__ = ["Device", "Program", "driver_errors", "open_device", "open_entry"]

PHONE_ALLOCATION = 256 * 2**20

_KERNELS_PER_PROGRAM = 128
"""A program costs PoCL 0.3 s before its first kernel, and each kernel more as it grows."""
_BYTES_PER_BUILDER = 80_000
"""Less source than this does not pay for another process."""
_KEPT_PROGRAMS = 256
_UNCOUNTING_SECONDS = 5


class Device:
    def __init__(self, entry: DeviceEntry, way: Way) -> None:
        self.entry = entry
        handle = entry.handle
        self.reports = oclgrind.Reports() if entry.kind == "oclgrind" else None
        with driver_errors(f"opening {entry.name}"):
            self.context = cl.Context([handle])
            self.queue = cl.CommandQueue(self.context)
            self.counts_maps = self._counts_maps()
        self.is_emulated = entry.kind == "emulated"
        self.max_allocation = handle.max_mem_alloc_size
        if self.is_emulated:
            self.max_allocation = min(self.max_allocation, PHONE_ALLOCATION)
        self.target = target_of(entry, self.context, way)
        self.shares_host_memory = self.target.is_cpu
        self.epoch = object()
        """Replaced whenever a tensor changes state, so that a launch knows to look again."""
        self.compiler = Compiler(entry, self.queue, self.target.is_cpu)
        self._programs: dict[tuple[str, ...], Program] = {}
        self._building = threading.Lock()

    def require_allocatable(self, size: int, contents: str) -> None:
        if size > self.max_allocation:
            raise DeviceError(
                f"{size} bytes of {contents} exceed the largest buffer of {self.entry.name}, "
                f"{self.max_allocation} bytes"
            )

    def build(self, kernels: Sequence[Kernel], apart: Sequence[Kernel] = ()) -> dict[str, Program]:
        """The program of each kernel, by name. Equal kernels compile once.

        Each of `apart` gets a program of its own.
        """
        parts: list[Sequence[Kernel]] = [[kernel] for kernel in distinct(apart)]
        parts += _shares(distinct(kernels), self.compiler.builders)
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

    def unmap(self, memory: cl.Buffer, mapped: Any) -> None:
        """End a map, and wait until the driver counts it no more.

        PoCL 3.1 lowers the count after it has completed the event, on a thread that may be paused.
        """
        before = memory.map_count if self.entry.is_pocl else 0
        mapped.base.release(self.queue).wait()
        deadline = time.monotonic() + _UNCOUNTING_SECONDS
        while 0 < before <= memory.map_count and time.monotonic() < deadline:
            time.sleep(1e-4)

    def _counts_maps(self) -> bool:
        """Whether the driver keeps a buffer's count of open maps. Rusticl and Oclgrind do not."""
        memory = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size=4)
        mapped: Any
        mapped, _ = cl.enqueue_map_buffer(self.queue, memory, cl.map_flags.WRITE, 0, (4,), UCHAR)
        while_mapped = memory.map_count
        self.unmap(memory, mapped)
        return (while_mapped, memory.map_count) == (1, 0)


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
_passed_over: set[DeviceEntry] = set()
_opening = threading.Lock()


def open_entry(entry: DeviceEntry, way: Way) -> Device:
    """The entry's device, which is opened once in a process."""
    with _opening:
        if entry not in _open:
            _open[entry] = Device(entry, way)
        return _open[entry]


def open_device(choice: str | int | None) -> Device:
    """The first device that `choice` may mean and that can run a model."""
    *preferred, last = candidates(choice)
    for entry in preferred:
        if entry in _open:
            return _open[entry]
        if entry in _passed_over:
            continue
        try:
            if entry.is_pocl:
                linker.require(entry)
            return open_entry(entry, trials.working_way(entry))
        except DeviceError as error:
            _passed_over.add(entry)
            warnings.warn(f"a device is passed over: {error}", RuntimeWarning, stacklevel=2)
    if last in _open:
        return _open[last]
    # With no other device to turn to, a trial is only of use to choose between ways.
    return open_entry(last, trials.working_way(last) if last.is_pocl_cpu else Way.LAUNCHED)
