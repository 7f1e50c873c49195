"""All that decides which code a driver makes of a source, as a key for the cache."""

import hashlib
import os

import pyopencl as cl

from twinfer_accel.devices import variables
from twinfer_accel.devices.cpu_flags import cpu_flags
from twinfer_accel.devices.discovery import DeviceEntry


def build_options(entry: DeviceEntry) -> list[str]:
    options = ["-w"]
    if entry.kind == "oclgrind":
        # Oclgrind cannot interpret all that its own optimiser emits.
        options.append("-cl-opt-disable")
    if entry.handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    return options


def cache_key(entry: DeviceEntry, source: str) -> str:
    handle = entry.handle
    identity: list[object] = [
        (handle.platform.version, handle.name, handle.version, handle.driver_version),
        build_options(entry),
        os.environ.get("PYOPENCL_BUILD_OPTIONS"),
        variables.history(),
    ]
    if entry.kind != "gpu":
        identity.append((entry.substituted_cpu, sorted(cpu_flags())))
    if entry.is_pocl:
        # PyOpenCL adds its own folder to the options, and PoCL names its files after those.
        identity.append(cl.__file__)
    return hashlib.sha256(f"{identity!r}{source}".encode()).hexdigest()
