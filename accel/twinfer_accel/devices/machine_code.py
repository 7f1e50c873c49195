"""The library into which PoCL has compiled a CPU's program, on Linux."""

import ctypes
import functools
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from twinfer.errors import DeviceError


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.dlopen.restype = ctypes.c_void_p
    return library


class MachineCode:
    """Keeps the library loaded, although PoCL unloads what it has launched least recently."""

    def __init__(self, path: Path, offsets: Sequence[int]) -> None:
        self.path, self.offsets = path, offsets
        """Of the team's `lead` and `run_item`."""
        handle = ctypes.c_void_p(libc().dlopen(os.fsencode(path), os.RTLD_NOW))
        if not handle:
            raise DeviceError(f"a program's code cannot be loaded from {path}")
        weakref.finalize(self, libc().dlclose, handle).atexit = False
        link_map, rtld_di_linkmap = ctypes.POINTER(ctypes.c_size_t)(), 2
        libc().dlinfo(handle, rtld_di_linkmap, ctypes.byref(link_map))
        lead, self.run_item = (link_map[0] + offset for offset in offsets)
        self.lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lead)
        """Does the job at an address, on the calling thread and whichever helpers come."""

    @classmethod
    def around(cls, addresses: Sequence[int]) -> "MachineCode":
        """The loaded library that holds these two functions."""
        found = (ctypes.c_void_p * 4)()
        if not (libc().dladdr(ctypes.c_void_p(addresses[0]), found) and found[0]):
            raise DeviceError("PoCL has put a program's code outside any library")
        path = Path(os.fsdecode(ctypes.string_at(found[0])))
        return cls(path, [address - (found[1] or 0) for address in addresses])
