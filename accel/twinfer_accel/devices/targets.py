"""What the schedules know about each kind of device."""

from dataclasses import replace

import pyopencl as cl

from twinfer_accel.devices import probe, tuning_files
from twinfer_accel.devices.cpu_target import cpu_target
from twinfer_accel.devices.discovery import DeviceEntry
from twinfer_accel.kernels.target import Target

PHONE = Target(is_cpu=False, lanes=4, units=4, max_group=128, local_bytes=16 * 1024)


def target_of(entry: DeviceEntry, context: cl.Context) -> Target:
    handle = entry.handle
    if entry.kind in ("emulated", "oclgrind"):
        return replace(PHONE, tuned=tuning_files.schedules_of(entry))
    limits = (handle.max_compute_units, handle.max_work_group_size, handle.local_mem_size)
    portable = Target(False, 4, *limits, "cl_khr_fp64" in handle.extensions)
    if entry.is_pocl and entry.kind != "gpu":
        return cpu_target(entry, portable)
    return replace(
        portable,
        features=probe.features(context),
        tuned=tuning_files.schedules_of(entry),
    )
