"""Compiled programs on disk.

An entry is a format tag, a SHA-256, and what a driver made. It appears by a
rename, so processes need no lock, and one that fails its checksum counts as missing.
"""

import contextlib
import hashlib
import os
import warnings
from pathlib import Path

import platformdirs

from twinfer.errors import ArgumentError
from twinfer.whole_files import written_whole

_TAG = b"twinfer program 1\n"
_DEFAULT_MEGABYTES = 1024


def cache_folder() -> Path:
    """`TWINFER_CACHE_DIR`, or the user's cache. It may be missing, read-only or full."""
    folder = os.environ.get("TWINFER_CACHE_DIR") or platformdirs.user_cache_dir("twinfer")
    return Path(os.path.expanduser(folder)).absolute()


class ProgramCache:
    def __init__(self) -> None:
        self._folder = cache_folder() / "twinfer-binaries"
        """Trimming deletes files, so no folder of the user's may be taken for this one."""
        text = os.environ.get("TWINFER_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
        if not text.isdecimal():
            raise ArgumentError(f"TWINFER_CACHE_MB must be a whole number, not {text!r}")
        self._limit = int(text) * 2**20
        """Zero leaves the cache unread and unchanged."""
        self._room, self._has_warned = 0, False

    def has(self, key: str) -> bool:
        return os.path.exists(self._folder / f"{key}.bin")

    def is_writable(self) -> bool:
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        return bool(self._limit) and os.access(self._folder, os.W_OK)

    def read(self, key: str) -> bytes | None:
        path = self._folder / f"{key}.bin"
        if not self._limit:
            return None
        try:
            content = path.read_bytes()
        except OSError:
            return None
        binary = content[len(_head(key, b"")) :]
        if not content.startswith(_head(key, binary)):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return binary

    def write(self, key: str, binary: bytes) -> None:
        """Store a binary. Warns, once, if the folder cannot take it."""
        if not self._limit:
            return
        try:
            self._store(f"{key}.bin", _head(key, binary) + binary)
            # Listing the folder takes long, so it waits until a fair part may have been added.
            self._room -= len(binary)
            if self._room < 0:
                self._room = self._limit // 64
                self._trim()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"kernels will not be cached in {self._folder}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def keep_failed(self, key: str, source: str) -> Path | None:
        """Save a source that did not build, where someone can read it."""
        try:
            return self._store(f"failed-{key[:12]}.cl", source.encode())
        except OSError:
            return None

    def _store(self, name: str, content: bytes) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        with written_whole(self._folder / name) as stream:
            stream.write(content)
        return self._folder / name

    def _trim(self) -> None:
        """Drop the least recently used files. Other processes may be doing the same."""
        files = []
        for entry in os.scandir(self._folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith((".bin", ".cl")):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        excess = sum(size for _, size, _ in files) + self._room - self._limit
        for _, size, path in sorted(files):
            if excess <= 0:
                break
            Path(path).unlink(missing_ok=True)
            excess -= size


def _head(key: str, binary: bytes) -> bytes:
    return _TAG + hashlib.sha256(key.encode() + binary).digest()
