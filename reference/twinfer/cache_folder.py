"""A folder of the cache.

An entry is a format tag, a SHA-256 and its content. It appears by a rename, so processes need no
lock, and one that fails its checksum counts as missing.
"""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from twinfer.errors import ArgumentError
from twinfer.whole_files import written_whole

_TAG = b"twinfer program 1\n"


def cache_folder() -> Path:
    """`TWINFER_CACHE_DIR`, or the user's cache. It may be missing, read-only or full."""
    folder = os.environ.get("TWINFER_CACHE_DIR") or platformdirs.user_cache_dir("twinfer")
    return Path(os.path.expanduser(folder)).absolute()


def megabytes(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise ArgumentError(f"{variable} must be a whole number, not {text!r}")
    return int(text)


@functools.cache
def code_digest(package: Path) -> str:
    """Stands for a package's version, which an edit in place would not change."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(package)):
        for name in sorted(x for x in names if x.endswith((".py", ".pyc"))):
            if not folder.endswith("__pycache__"):
                with open(os.path.join(folder, name), "rb") as file:
                    digest.update(file.read())
    return digest.hexdigest()


class CacheFolder:
    """At most `limit` megabytes of `contents`. Zero leaves the folder unread and unchanged."""

    mode = 0o777
    """The folder's permissions, before the process's mask."""

    def __init__(self, name: str, limit: int, contents: str) -> None:
        self._folder = cache_folder() / name
        """Trimming deletes files, so no folder of the user's may be taken for this one."""
        self.limit, self._contents = limit * 2**20, contents
        self._room, self._has_warned = 0, False

    def path_of(self, key: str) -> Path:
        return self._folder / f"{key}.bin"

    def has(self, key: str) -> bool:
        return os.path.exists(self.path_of(key))

    def keys(self, start: str) -> list[str]:
        return sorted(path.stem for path in self._folder.glob(f"{start}*.bin"))

    def is_writable(self) -> bool:
        if not self.limit:
            return False
        with contextlib.suppress(OSError):
            self._make()
        return os.access(self._folder, os.W_OK)

    def read(self, key: str) -> bytes | None:
        if not self.limit:
            return None
        try:
            entry = self.path_of(key).read_bytes()
        except OSError:
            return None
        content = entry[len(_head(key, b"")) :]
        if not entry.startswith(_head(key, content)):
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path_of(key))
        return content

    def write(self, key: str, content: bytes) -> None:
        self.write_raw(key, [_head(key, content), content])

    def write_raw(self, key: str, pieces: Sequence[bytes | memoryview]) -> bool:
        """Store a file with no head. Warns, once, and returns False if the folder cannot."""
        if not self.limit:
            return False
        try:
            self._store(self.path_of(key).name, pieces)
            # Listing the folder takes long, so it waits until a fair part may have been added.
            self._room -= sum(map(len, pieces))
            if self._room < 0:
                self._room = self.limit // 64
                self._trim()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"{self._contents} will not be cached in {self._folder}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        return True

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self.path_of(key).unlink()

    def _make(self) -> None:
        self._folder.mkdir(self.mode, parents=True, exist_ok=True)

    def _store(self, name: str, pieces: Sequence[bytes | memoryview]) -> Path:
        self._make()
        with written_whole(self._folder / name) as stream:
            stream.writelines(pieces)
        return self._folder / name

    def _trim(self) -> None:
        """Drop the least recently used files. Other processes may be doing the same."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith((".bin", ".cl")):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in files) + self._room - self.limit
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size


def _head(key: str, content: bytes) -> bytes:
    return _TAG + hashlib.sha256(key.encode() + content).digest()
