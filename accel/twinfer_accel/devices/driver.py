"""The guard around calls into the OpenCL driver."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from twinfer.errors import DeviceError

_EXHAUSTED = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class Process:
    """Knows of a fork. A driver loses its threads and locks in one, so any call may then hang."""

    has_driver = False
    is_forked = False

    @classmethod
    def require_unforked(cls) -> None:
        if cls.is_forked:
            raise DeviceError(
                "OpenCL cannot be used in a process that was forked after its parent used it; "
                "start processes with multiprocessing's 'spawn' method, or fork before loading"
            )

    @classmethod
    def _note_fork(cls) -> None:
        cls.is_forked = cls.has_driver


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Process._note_fork)


@contextmanager
def driver_errors(doing: str) -> Iterator[None]:
    Process.require_unforked()
    try:
        yield
    except cl.Error as error:
        fault = "ran out of memory" if getattr(error, "code", 0) in _EXHAUSTED else "failed"
        raise DeviceError(f"the device {fault} while {doing}: {error}") from error
