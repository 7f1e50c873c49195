"""What the schedules know about PoCL's CPU device."""

from dataclasses import replace

from twinfer_accel.devices import pocl
from twinfer_accel.devices.discovery import DeviceEntry
from twinfer_accel.kernels.target import Target


def cpu_target(entry: DeviceEntry, limits: Target) -> Target:
    flags = frozenset(pocl.cpu_flags())
    lanes = 16 if "avx512f" in flags else max(entry.handle.native_vector_width_float, 4)
    registers = 16 if "sse2" in flags and lanes < 16 else 32
    return replace(limits, is_cpu=True, lanes=lanes, registers=registers, features=flags)
