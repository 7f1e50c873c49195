"""Carries the files that PoCL makes for a program between its scratch folder and the cache.

PoCL's program binaries would not do: they hold code for any work-group size, which is slow to
build and is not what a launch uses.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from twinfer_accel.devices.cache import ProgramCache
from twinfer_accel.devices.scratch import scratch_folder

_BITCODE = "program.bc"


class PoclFiles:
    """An entry is a file's path in the scratch folder, a newline, and its content.

    The bitcode lies under the program's key, and machine code under that and the kernel's name.
    """

    def __init__(self, cache: ProgramCache, key: str) -> None:
        self._cache, self._key, self._root = cache, key, scratch_folder()
        self._folder: Path | None = None
        self._kept: set[str] = set()
        self.is_complete = False
        """Whether the cache held the machine code of every kernel."""

    @contextlib.contextmanager
    def building(self, kernels: Sequence[str]) -> Iterator[None]:
        """Around the build, which then finds what earlier processes made."""
        if bitcode := self._restore(""):
            self._folder = bitcode.parent
            self._kept = {name for name in kernels if self._restore(name)}
            self.is_complete = len(self._kept) == len(kernels)
        before = set(self._root.glob(f"*/*/{_BITCODE}"))
        yield
        made = set(self._root.glob(f"*/*/{_BITCODE}")) - before
        if len(made) == 1:
            bitcode = made.pop()
            self._folder, self._kept = bitcode.parent, set()
            self._store("", bitcode)

    def keep(self, kernel: str) -> None:
        """After a launch, since PoCL makes a kernel's machine code at its first."""
        if self._folder and kernel not in self._kept:
            self._kept.add(kernel)
            if library := next(self._folder.glob(f"{kernel}/*/{kernel}.so"), None):
                self._store(kernel, library)

    def _store(self, part: str, path: Path) -> None:
        with contextlib.suppress(OSError):
            name = path.relative_to(self._root).as_posix()
            self._cache.write(f"{self._key}{part}", name.encode() + b"\n" + path.read_bytes())

    def _restore(self, part: str) -> Path | None:
        name, _, content = (self._cache.read(f"{self._key}{part}") or b"").partition(b"\n")
        path = self._root / name.decode()
        if not content or ".." in path.parts or not path.is_relative_to(self._root):
            return None
        if not path.exists():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name("partial")
                partial.write_bytes(content)
                partial.replace(path)
            except OSError:
                return None
        return path
