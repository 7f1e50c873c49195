"""Settings for PoCL, and a repair for its wheel on CPUs that are newer than its compiler."""

import ctypes
import os
import sys
from pathlib import Path

import pyopencl as cl

from twinfer_accel.devices import scratch
from twinfer_accel.devices.cpu_flags import cpu_flags

_WHEEL_RELEASE = "PoCL 3.0-rc2 "
_TRIPLE_OFFSET, _CPU_OFFSET = 632, 640
"""Where that release's device record points to its target triple and its CPU name."""

_AVX2 = {"avx2", "fma", "bmi2", "f16c", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_KNOWN_CPUS: tuple[tuple[str, set[str]], ...] = (
    ("cascadelake", _AVX512 | {"avx512_vnni"}),
    ("skylake-avx512", _AVX512),
    ("haswell", _AVX2),
    ("x86-64", set()),
)
"""Names that LLVM 14 knows, best first, with the flags that each needs."""


def substitute_cpu(flags: frozenset[str]) -> str:
    return next(name for name, needed in _KNOWN_CPUS if needed <= flags)


def configure() -> None:
    """Set PoCL's environment, which it reads once, when platforms are first listed."""
    # A folder that the user names is theirs to look after; one inherited from a parent is not.
    if Path(os.environ.get("POCL_CACHE_DIR") or scratch.PREFIX).name.startswith(scratch.PREFIX):
        os.environ["POCL_CACHE_DIR"] = str(scratch.scratch_folder())
    if sys.platform == "linux":
        os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", str(len(os.sched_getaffinity(0))))


def cpu_name_slot(device: cl.Device) -> ctypes.c_char_p | None:
    """The device record's pointer to its CPU name, if this is exactly the wheel's release."""
    is_wheel = _WHEEL_RELEASE in device.platform.version and "LLVM 14." in device.platform.version
    if not (is_wheel and sys.platform == "linux" and "x86_64-unknown-linux-gnu" in device.version):
        return None
    triple = ctypes.c_char_p.from_address(device.int_ptr + _TRIPLE_OFFSET)
    if triple.value != b"x86_64-unknown-linux-gnu":
        return None
    return ctypes.c_char_p.from_address(device.int_ptr + _CPU_OFFSET)


def repair(device: cl.Device) -> str | None:
    """If the wheel calls this CPU `generic`, it builds nothing: give it a name that it knows.

    No build flag has that effect. Returns the name substituted.
    """
    slot = cpu_name_slot(device)
    name = substitute_cpu(cpu_flags())
    # LLVM 14 takes a Zen 4 for a Zen 3, which has no AVX-512.
    if slot is None or slot.value not in (b"generic", b"znver3" if cpu_flags() >= _AVX512 else b""):
        return None
    strdup = ctypes.CDLL(None).strdup
    strdup.restype = ctypes.c_void_p
    # The C heap keeps the string alive for as long as PoCL may read or free it.
    ctypes.c_void_p.from_address(ctypes.addressof(slot)).value = strdup(name.encode())
    return name
