"""Lists the devices and picks one."""

import functools
import os
import re
import threading
from dataclasses import dataclass, replace

import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices import advice, pocl, variables
from twinfer_accel.devices.driver import Process

_DEFAULT_KINDS = ("gpu", "cpu", "accelerator")
"""An accelerator is an FPGA, its emulator or a DSP, and seldom builds kernels in good time."""
KINDS = (*_DEFAULT_KINDS, "emulated", "oclgrind")


@dataclass(frozen=True)
class DeviceEntry:
    """A device that can be chosen. Listing it builds nothing."""

    kind: str
    handle: cl.Device
    substituted_cpu: str | None = None

    @property
    def name(self) -> str:
        name = self.handle.name.strip()
        return f"emulated GPU on {name}" if self.kind == "emulated" else name

    @property
    def driver(self) -> str:
        return f"{self.handle.platform.name.strip()} {self.handle.driver_version.strip()}"

    @property
    def is_pocl(self) -> bool:
        return "PoCL" in self.handle.platform.version

    @property
    def is_pocl_cpu(self) -> bool:
        """Whether it gets the CPU schedules. Every other device gets those of a GPU."""
        return self.is_pocl and self.kind == "cpu"

    @property
    def defect(self) -> str | None:
        """Why it cannot run twinfer's kernels, if its own description says so."""
        handle = self.handle
        if re.search(r"OpenCL (C )?1\.[01]\b", f"{handle.version} {handle.opencl_c_version}"):
            return "its driver is older than OpenCL 1.2"
        if not handle.available:
            return "its driver reports it as not available"
        if not handle.compiler_available:
            return "its driver has no compiler"
        if not handle.endian_little:
            return "it is big-endian"
        if handle.profile == "EMBEDDED_PROFILE":
            # That profile makes optional what the full one promises.
            if "cles_khr_int64" not in handle.extensions:
                return "it has no 64-bit integers"
            if not handle.single_fp_config & cl.device_fp_config.INF_NAN:
                return "its floats have no infinity or NaN"
            if not handle.single_fp_config & cl.device_fp_config.ROUND_TO_NEAREST:
                return "its floats do not round to nearest"
        return None


_listing = threading.Lock()


def list_devices() -> tuple[DeviceEntry, ...]:
    """In the order of `KINDS`, with the wheel's PoCL first among the CPUs."""
    Process.require_unforked()
    with _listing:
        return _list_once()


@functools.cache
def _list_once() -> tuple[DeviceEntry, ...]:
    pocl.configure()
    variables.history()  # A driver may read its variables as it loads.
    Process.has_driver = True
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    handles: dict[int, cl.Device] = {}
    for platform in platforms:
        try:
            handles.update({device.int_ptr: device for device in platform.get_devices()})
        except cl.Error:
            continue
    entries = [DeviceEntry(_kind(d), d, pocl.repair(d)) for d in handles.values()]
    entries.sort(key=lambda e: (KINDS.index(e.kind), pocl.cpu_name_slot(e.handle) is None))
    cpus = [entry for entry in entries if entry.kind == "cpu" and not entry.defect]
    if cpus:
        entries.append(replace(cpus[0], kind="emulated"))
    return tuple(sorted(entries, key=lambda entry: KINDS.index(entry.kind)))


def _kind(device: cl.Device) -> str:
    if "Oclgrind" in device.platform.name:
        return "oclgrind"
    if device.type & cl.device_type.CPU:
        return "cpu"
    return "gpu" if device.type & cl.device_type.GPU else "accelerator"


def candidates(choice: str | int | None) -> list[DeviceEntry]:
    """The usable devices that a kind, an index or part of a name may mean, best first.

    No choice means `TWINFER_DEVICE`, else a GPU, else a CPU.
    """
    wanted = str(os.environ.get("TWINFER_DEVICE", "") if choice is None else choice).strip().lower()
    entries = list_devices()
    if not wanted:
        found = [entry for entry in entries if entry.kind in _DEFAULT_KINDS]
    elif wanted in KINDS:
        found = [entry for entry in entries if entry.kind == wanted]
    elif wanted.isdecimal() and int(wanted) < len(entries):
        found = [entries[int(wanted)]]
    else:
        found = [entry for entry in entries if wanted in f"{entry.name} {entry.driver}".lower()]
        found = [] if wanted.isdecimal() and len(wanted) < 3 else found
    if usable := [entry for entry in found if not entry.defect]:
        return usable
    if found:
        defects = "; ".join(f"{entry.name} cannot be used: {entry.defect}" for entry in found)
        raise DeviceError(f"{defects}; {advice.how_to_get(found[0].kind)}")
    if wanted in ("", *KINDS) or not entries:
        what = f"`{wanted}` device" if wanted else "OpenCL device"
        raise DeviceError(f"there is no {what}; {advice.how_to_get(wanted)}")
    listed = ", ".join(f"{index}: {entry.name}" for index, entry in enumerate(entries))
    raise DeviceError(f"no device matches {wanted!r}; there are {listed}")
