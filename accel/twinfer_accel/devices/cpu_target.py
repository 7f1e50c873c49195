"""What the schedules know about PoCL's CPU device."""

import sys
from dataclasses import replace
from pathlib import Path

from twinfer_accel.devices.cpu_flags import cpu_flags
from twinfer_accel.devices.discovery import DeviceEntry
from twinfer_accel.kernels.target import Target

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHE = 512 * 1024


def cpu_target(entry: DeviceEntry, limits: Target) -> Target:
    flags = cpu_flags()
    lanes = 16 if "avx512f" in flags else max(entry.handle.native_vector_width_float, 4)
    return replace(
        limits,
        is_cpu=True,
        lanes=lanes,
        registers=16 if "sse2" in flags and lanes < 16 else 32,
        cache_bytes=second_level_cache(),
        local_bytes=_stack_bytes(),
        features=flags,
    )


def second_level_cache(caches: Path = _CACHES) -> int:
    """In bytes, as Linux describes it. A huge one is shared by a cluster of cores."""
    for folder in sorted(caches.glob("index*")):
        try:
            if int((folder / "level").read_text()) == 2:
                kibibytes = int((folder / "size").read_text().strip().removesuffix("K"))
                return 1024 * min(max(kibibytes, 128), 2048)
        except (OSError, ValueError):
            continue
    return _USUAL_CACHE


def _stack_bytes() -> int:
    """What a step may take of its thread's stack, which only Linux makes large."""
    if sys.platform != "linux":
        return 256 * 1024
    import resource

    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    return 2**20 if limit == resource.RLIM_INFINITY else min(2**20, limit // 4)
