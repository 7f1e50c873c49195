"""Finds backends through the entry-point group `twinfer.backends`."""

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from twinfer.errors import ArgumentError

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


@functools.cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="twinfer.backends")}


def backend(name: str, device: str | int | None = None) -> "Backend":
    """A new instance of the backend registered as `name`."""
    if name not in _installed():
        known = ", ".join(sorted(_installed())) or "none (is twinfer installed?)"
        raise ArgumentError(f"there is no backend called {name!r}; installed: {known}")
    instance: Backend = _installed()[name].load()(device)
    return instance


@functools.cache
def default_backend() -> "Backend":
    """The backend of a tensor or context that was given none."""
    return backend("reference")
