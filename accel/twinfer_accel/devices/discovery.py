"""Lists the devices and picks one."""

import functools
import os
import threading
from dataclasses import dataclass, replace

import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer_accel.devices import advice, pocl
from twinfer_accel.devices.driver import Process

KINDS = ("gpu", "cpu", "emulated", "oclgrind")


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


_listing = threading.Lock()


def list_devices() -> tuple[DeviceEntry, ...]:
    """GPUs, then CPUs with the wheel's PoCL first, then the two checking devices."""
    Process.require_unforked()
    with _listing:
        return _list_once()


@functools.cache
def _list_once() -> tuple[DeviceEntry, ...]:
    pocl.configure()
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
    entries += [replace(entry, kind="emulated") for entry in entries if entry.kind == "cpu"][:1]
    return tuple(sorted(entries, key=lambda entry: KINDS.index(entry.kind)))


def _kind(device: cl.Device) -> str:
    if "Oclgrind" in device.platform.name:
        return "oclgrind"
    return "cpu" if device.type & cl.device_type.CPU else "gpu"


def candidates(choice: str | int | None) -> list[DeviceEntry]:
    """The devices that a kind, an index or part of a name may mean, best first.

    No choice means `TWINFER_DEVICE`, else a GPU, else a CPU.
    """
    wanted = str(os.environ.get("TWINFER_DEVICE", "") if choice is None else choice).strip().lower()
    entries = list_devices()
    if not wanted:
        found = [entry for entry in entries if entry.kind in ("gpu", "cpu")]
    elif wanted in KINDS:
        found = [entry for entry in entries if entry.kind == wanted]
    elif wanted.isdecimal() and int(wanted) < len(entries):
        found = [entries[int(wanted)]]
    else:
        found = [entry for entry in entries if wanted in f"{entry.name} {entry.driver}".lower()]
        found = [] if wanted.isdecimal() and len(wanted) < 3 else found
    if found:
        return found
    if wanted in ("", *KINDS) or not entries:
        what = f"`{wanted}` device" if wanted else "OpenCL device"
        raise DeviceError(f"there is no {what}; {advice.how_to_get(wanted)}")
    listed = ", ".join(f"{index}: {entry.name}" for index, entry in enumerate(entries))
    raise DeviceError(f"no device matches {wanted!r}; there are {listed}")
