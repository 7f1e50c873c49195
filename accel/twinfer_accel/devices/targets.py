"""What the schedules know about each kind of device."""

from dataclasses import replace

import pyopencl as cl

from twinfer_accel.devices import probe, tuning_files
from twinfer_accel.devices.cpu_target import cpu_target
from twinfer_accel.devices.discovery import DeviceEntry
from twinfer_accel.devices.trials import Way
from twinfer_accel.kernels.cpu import arm
from twinfer_accel.kernels.target import FULL_PROFILE_ARGUMENT_BYTES, Target

PHONE = Target(is_cpu=False, lanes=4, units=4, max_group=128, local_bytes=16 * 1024)


def target_of(entry: DeviceEntry, context: cl.Context, way: Way) -> Target:
    handle = entry.handle
    limits = Target(
        is_cpu=False,
        lanes=4,
        units=handle.max_compute_units,
        # Every launch has one dimension.
        max_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
        local_bytes=handle.local_mem_size,
        has_double="cl_khr_fp64" in handle.extensions,
        has_fma=bool(handle.single_fp_config & cl.device_fp_config.FMA),
        argument_bytes=min(handle.max_parameter_size, FULL_PROFILE_ARGUMENT_BYTES),
    )
    if entry.is_pocl_cpu:
        target = cpu_target(entry, limits)
        if way is Way.CALLED:
            return target
        # Arm's assembly has failed its trial, or has had none.
        return replace(target, is_launched=True, features=target.features - arm.FEATURES)
    tuned = tuning_files.schedules_of(entry)
    if entry.kind in ("emulated", "oclgrind"):
        return replace(
            PHONE,
            max_group=min(PHONE.max_group, limits.max_group),
            local_bytes=min(PHONE.local_bytes, limits.local_bytes),
            argument_bytes=limits.argument_bytes,
            tuned=tuned,
        )
    return replace(limits, features=probe.features(context), tuned=tuned)


def device_class(entry: DeviceEntry, target: Target) -> str:
    """A name that two devices share only if they make the same plans."""
    handle = entry.handle
    platform = handle.platform.name.strip()
    if entry.is_pocl_cpu or entry.kind in ("emulated", "oclgrind"):
        return entry.kind
    if entry.kind == "cpu":
        # The GPU schedules fuse by the number of units.
        return f"{platform} CPU with {target.units} units"
    name = entry.name
    if handle.platform.vendor != handle.vendor:
        name += f" under {platform}"
    if probe.takes_ptx(handle) and probe.is_off():
        name += " without inline PTX"
    return name
