"""Carries the files that PoCL makes for a program between its scratch folder and the cache.

PoCL's program binaries would not do: they hold code for any work-group size, which is slow to
build and is not what a launch uses.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from twinfer.errors import DeviceError
from twinfer_accel.devices.cache import ProgramCache
from twinfer_accel.devices.machine_code import MachineCode
from twinfer_accel.devices.scratch import scratch_folder
from twinfer_accel.kernels.cpu import team

_BITCODE = "program.bc"


def _offsets_key(library: Path) -> str:
    """The cache key of offsets, which are true only of these very bytes."""
    return hashlib.sha256(library.read_bytes()).hexdigest()


class PoclFiles:
    """An entry is a file's path in the scratch folder, a newline, and its content.

    The bitcode lies under the program's key, and machine code under that and the kernel's name.
    """

    def __init__(self, cache: ProgramCache, key: str) -> None:
        self._cache, self._key, self._root = cache, key, scratch_folder()
        self._folder: Path | None = None
        self._kept: dict[str, Path | None] = {}
        self.is_complete = False
        """Whether the cache held the machine code of every kernel."""

    def restore(self, kernels: Sequence[str]) -> None:
        """Put back what earlier processes made, where a build will find it."""
        if bitcode := self._restore(""):
            self._folder = bitcode.parent
            self._kept = {name: path for name in kernels if (path := self._restore(name))}
            self.is_complete = len(self._kept) == len(kernels)

    def machine_code(self) -> MachineCode | None:
        """A restored team's code, which needs no build."""
        with contextlib.suppress(OSError, DeviceError):
            library = self._kept.get(team.NAME)
            if library and (offsets := self._cache.read(_offsets_key(library))):
                return MachineCode(library, json.loads(offsets))
        return None

    def keep_offsets(self, code: MachineCode) -> None:
        with contextlib.suppress(OSError):
            self._cache.write(_offsets_key(code.path), json.dumps(code.offsets).encode())

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Around the build, to find and keep the bitcode that it makes."""
        before = set(self._root.glob(f"*/*/{_BITCODE}"))
        yield
        made = set(self._root.glob(f"*/*/{_BITCODE}")) - before
        if len(made) == 1:
            bitcode = made.pop()
            self._folder, self._kept = bitcode.parent, {}
            self._store("", bitcode)

    def keep(self, kernel: str) -> None:
        """After a launch, since PoCL makes a kernel's machine code at its first."""
        if self._folder and kernel not in self._kept:
            library = self._kept[kernel] = next(self._folder.glob(f"{kernel}/*/{kernel}.so"), None)
            if library:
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
