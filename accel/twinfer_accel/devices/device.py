"""An open device: its context, its limits and the programs built for it."""

import hashlib
import shutil
import threading
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices import advice, oclgrind
from twinfer_accel.devices.cache import cache_folder
from twinfer_accel.devices.discovery import DeviceEntry, candidates
from twinfer_accel.devices.driver import driver_errors
from twinfer_accel.devices.jobs import Crew
from twinfer_accel.devices.program import Program, TeamProgram
from twinfer_accel.devices.targets import target_of
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.program import distinct, program_source

__all__ = ["Device", "Program", "driver_errors", "open_device", "open_entry"]

PHONE_ALLOCATION = 256 * 2**20

_KERNELS_PER_PROGRAM = 128
"""A program costs PoCL 0.3 s before its first kernel, and each kernel more as it grows."""
_KEPT_PROGRAMS = 256


class Device:
    def __init__(self, entry: DeviceEntry) -> None:
        self.entry = entry
        handle = entry.handle
        if entry.is_pocl and not shutil.which("ld"):
            raise DeviceError(f"{entry.name} has no linker. {advice.how_to_get_a_linker()}")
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
        self._build_options = ["-w"]
        if self.reports:
            # Oclgrind cannot interpret all that its own optimiser emits.
            self._build_options.append("-cl-opt-disable")
        if handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._build_options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._programs: dict[tuple[str, ...], Program] = {}
        self._building = threading.Lock()

    @cached_property
    def crew(self) -> Crew:
        return Crew(self.context)

    def build(self, kernels: Sequence[Kernel]) -> dict[str, Program]:
        """The program of each kernel, by name. Equal kernels compile once."""
        unique, programs = distinct(kernels), {}
        for start in range(0, len(unique), _KERNELS_PER_PROGRAM):
            program = self._program(unique[start : start + _KERNELS_PER_PROGRAM])
            programs.update(dict.fromkeys(program.numbers, program))
        return programs

    def _program(self, kernels: Sequence[Kernel]) -> Program:
        names = tuple(kernel.name for kernel in kernels)
        with self._building:
            program = self._programs.pop(names, None)
            if program is None:
                built = self._compile(program_source(kernels, self.target))
                is_team = self.target.is_cpu
                program = (
                    TeamProgram(built, names, self.queue) if is_team else Program(built, names)
                )
            self._programs[names] = program
            if len(self._programs) > _KEPT_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return program

    def try_a_kernel(self) -> None:
        """Raise `DeviceError` unless the device can compile and run."""
        source = (
            "__kernel void square(__global int *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }"
        )
        values = np.arange(4, dtype=np.int32)
        with driver_errors("running a trial kernel"):
            memory = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
            cl.Kernel(self._compile(source), "square")(self.queue, (4,), (1,), memory)
            cl.enqueue_copy(self.queue, values, memory)
        if values.tolist() != [0, 1, 4, 9]:
            raise DeviceError(f"a trial kernel gave {values.tolist()} instead of [0, 1, 4, 9]")

    def _compile(self, source: str) -> cl.Program:
        """PoCL and NVIDIA cache on disk themselves; for other drivers PyOpenCL does."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                folder = str(cache_folder() / "programs")
                program = cl.Program(self.context, source)
                program.build(self._build_options, cache_dir=folder)
                return program
        except cl.Error as error:
            kept = cache_folder() / f"failed-{hashlib.sha256(source.encode()).hexdigest()[:12]}.cl"
            kept.write_text(source)
            raise DeviceError(f"{self.entry.name} cannot build {kept}: {error}") from error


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
