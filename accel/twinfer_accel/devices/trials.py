"""Finds out whether a device runs a small model, and in which way.

A driver that fails may take its process with it, so the model runs in a child: the program
`twinfer_accel.trial_run`. A pass is kept in the cache.
"""

import contextlib
import enum
import os
import subprocess

from twinfer.errors import DeviceError
from twinfer_accel.devices import advice, pocl, variables
from twinfer_accel.devices.builders import child_python, has_interpreter
from twinfer_accel.devices.cache import ProgramCache
from twinfer_accel.devices.discovery import DeviceEntry, list_devices
from twinfer_accel.devices.identity import cache_key
from twinfer_accel.kernels.cpu import arm, team

_SECONDS = 120
"""A trial takes a few seconds, so after this long it has hung."""


class Way(enum.StrEnum):
    """How a device's kernels are started."""

    CALLED = "called"
    """The thread that runs a model calls PoCL's machine code itself, with all its assembly."""
    LAUNCHED = "launched"
    """Through the driver alone, as OpenCL intends."""


def ways(entry: DeviceEntry) -> list[Way]:
    """Those that a device might take, the fastest first."""
    if entry.is_pocl_cpu and team.CALLER_LEADS:
        return [Way.CALLED, Way.LAUNCHED]
    return [Way.LAUNCHED]


def working_way(entry: DeviceEntry) -> Way:
    """The fastest way that has passed a trial, now or in an earlier process."""
    if recorded := ProgramCache().read(_key(entry)):
        return Way(recorded.decode())
    if _is_as_tested(entry):
        return ways(entry)[0]
    if not has_interpreter():
        return Way.LAUNCHED
    return try_device(entry)


def try_device(entry: DeviceEntry) -> Way:
    """The fastest way that passes a new trial. Raises `DeviceError` if none does."""
    for way in ways(entry):
        fault = fault_of(entry, way)
        if fault is None:
            ProgramCache().write(_key(entry), way.encode())
            return way
    remedy = advice.how_to_get_a_linker() if entry.is_pocl else "Update its driver"
    raise DeviceError(f"{entry.name} fails a trial run: {fault}\n{remedy}")


def fault_of(entry: DeviceEntry, way: Way) -> str | None:
    """What goes wrong when a small model is built anew and run, if anything."""
    order = {"device": list_devices().index(entry), "way": way}
    no_caches = {"TWINFER_CACHE_MB": "0", "POCL_CACHE_DIR": ""}
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(child_python("twinfer_accel.trial_run", order, no_caches))
            complaint, _ = child.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return f"it had not finished after {_SECONDS} s"
        except OSError as error:
            return f"no process could be started: {error}"
    if child.returncode == 0:
        return None
    return complaint.strip() or "its driver crashed"


def _is_as_tested(entry: DeviceEntry) -> bool:
    """Whether this is the PoCL wheel with no settings, the very compiler that CI tries."""
    has_settings = any(variables.history()) or os.environ.get("PYOPENCL_BUILD_OPTIONS")
    return pocl.cpu_name_slot(entry.handle) is not None and not has_settings


def _key(entry: DeviceEntry) -> str:
    assembly = team.team_source([], caller_leads=True), *arm.SOURCES
    return cache_key(entry, f"trial of {entry.kind} {assembly}")
