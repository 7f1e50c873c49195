"""Which instructions this CPU has, under the names that Linux gives them."""

import ctypes
import functools
import platform
import sys
from pathlib import Path

from twinfer_accel.kernels.cpu import arm

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_BITS = {arm.DOT_PRODUCTS: (_AT_HWCAP, 20), arm.BRAIN_FLOATS: (_AT_HWCAP2, 14)}
"""The flags that the schedules ask about, each as a bit of a word that Linux gives a process."""


@functools.cache
def cpu_flags() -> frozenset[str]:
    if sys.platform == "linux" and platform.machine() == "aarch64":
        return _arm_flags()
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return frozenset()
    return frozenset(next((line for line in lines if line.startswith("flags")), "").split()[2:])


def _arm_flags() -> frozenset[str]:
    """In an emulated container, /proc/cpuinfo describes the host, so the process is asked.

    Its whole words are among the flags, so that CPUs that differ at all share no cached code.
    """
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    words = {kind: getauxval(kind) for kind in (_AT_HWCAP, _AT_HWCAP2)}
    named = (name for name, (kind, bit) in _ARM_BITS.items() if words[kind] >> bit & 1)
    return frozenset([*named, *(f"auxv{kind}={word:#x}" for kind, word in words.items())])
