"""Finds backends through the entry-point group `twinfer.backends`."""

import functools
import operator
import os
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from twinfer.errors import ArgumentError
from twinfer.tensors.backend import StorageBackend

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


@functools.cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="twinfer.backends")}


def backend(name: str, device: str | int | None = None, threads: int | None = None) -> "Backend":
    """A new instance of the backend registered as `name`.

    `threads`, else `TWINFER_THREADS`, limits the threads that one run takes on a CPU device.
    """
    if not isinstance(device, str | int | None) and not hasattr(device, "__index__"):
        raise ArgumentError(f"a device is a name or an index, not {device!r}")
    count = _thread_count(threads)
    if not isinstance(name, str) or name not in _installed():
        known = ", ".join(sorted(_installed())) or "none (is twinfer installed?)"
        raise ArgumentError(f"there is no backend called {name!r}; installed: {known}")
    instance: Backend = _installed()[name].load()(device)
    instance.threads = count
    return instance


def _thread_count(threads: int | None) -> int | None:
    if threads is None:
        text = os.environ.get("TWINFER_THREADS", "").strip()
        if text and not (text.isdecimal() and int(text)):
            raise ArgumentError(f"TWINFER_THREADS must be a whole number from 1, not {text!r}")
        return int(text) if text else None
    if not hasattr(threads, "__index__") or threads < 1:
        raise ArgumentError(f"threads must be a whole number from 1, not {threads!r}")
    return operator.index(threads)


@functools.cache
def default_backend() -> "Backend":
    """The backend of a tensor or context that was given none."""
    return backend("reference")


StorageBackend.default = default_backend
