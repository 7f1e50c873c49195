"""The host's memory and cores. Its faults are not the device's."""

import contextvars
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import threadpoolctl

from twinfer.errors import ArgumentError

_T = TypeVar("_T")
_Item = TypeVar("_Item")

_MOST_THREADS = 8
"""More would wait for memory and for the interpreter."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_KEPT_BYTES = 2**30


def too_large(error: MemoryError) -> ArgumentError:
    return ArgumentError(f"the model needs more memory than this machine has. {error}".strip())


def keep_freed_memory() -> None:
    """Make the process reuse the pages of large arrays.

    glibc would hand them back, and the system would clear them again for the next temporary.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_ARENA_MAX, 1)


def on_all_cores(work: Callable[[_Item], _T], items: Sequence[_Item]) -> list[_T]:
    """The result of `work` for each item. It runs on as many threads as NumPy's BLAS may use."""
    blas = _blas()
    allowed = max((library["num_threads"] for library in blas.info()), default=os.cpu_count() or 1)
    threads = min(allowed, _MOST_THREADS, len(items))
    if threads < 2:
        return list(map(work, items))
    # The context holds NumPy's handling of floating-point errors.
    context = contextvars.copy_context()
    with blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda item: context.copy().run(work, item), items))


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
