"""Commands that go straight to the driver. PyOpenCL would ask for an event with each.

That costs a fifth of a launch's time, and more of a small copy's. Each command gives the driver's
status, or None if there is no such way. If it fails, PyOpenCL must do the work or name the error.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import TypeAlias

import pyopencl as cl

from twinfer.graph.types import Array

Command: TypeAlias = Callable[..., int | None]

_NO_EVENTS = 0, None, None


@functools.cache
def _function(name: str) -> Command:
    """The OpenCL loader's, which is found through PyOpenCL's extension module."""
    try:
        function: Command = getattr(ctypes.CDLL(cl._cl.__file__), name)
    except (OSError, AttributeError):
        return lambda *arguments: None
    return function


def launch(
    queue: cl.CommandQueue,
    kernel: cl.Kernel,
    items: tuple[int],
    group: tuple[int],
    first: tuple[int],
) -> Command:
    handles = (ctypes.c_void_p(x.int_ptr) for x in (queue, kernel))
    sizes = ((ctypes.c_size_t * 1)(*size) for size in (first, items, group))
    return functools.partial(_function("clEnqueueNDRangeKernel"), *handles, 1, *sizes, *_NO_EVENTS)


def write(queue: cl.CommandQueue, memory: cl.Buffer, at: int, data: Array) -> int | None:
    """Queue a copy of contiguous `data`, which the caller must keep until the queue finishes."""
    handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(memory.int_ptr)
    extent = ctypes.c_size_t(at), ctypes.c_size_t(data.nbytes), ctypes.c_void_p(data.ctypes.data)
    return _function("clEnqueueWriteBuffer")(*handles, 0, *extent, *_NO_EVENTS)
