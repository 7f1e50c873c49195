"""A folder of this process's own, for the files through which programs are built and loaded.

PoCL trusts whatever it finds in its own cache, and aborts the process on a damaged file. So it
gets this folder, which starts empty, and only checked binaries outlive the process.
"""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from twinfer.cache_folder import cache_folder
from twinfer.errors import DeviceError

PREFIX = "twinfer-scratch-"
_ROOM = 32 * 2**20
_SECONDS_TO_LOCK = 60


@functools.cache
def scratch_folder() -> Path:
    """In the cache folder, or else among the temporary files."""
    failures = []
    for parent in cache_folder, tempfile.gettempdir:
        try:
            return _create(Path(parent()))
        except OSError as error:
            failures.append(str(error))
    raise DeviceError(
        f"there is no folder to build kernels in ({'; '.join(failures)}); "
        "set TWINFER_CACHE_DIR to one that can be written"
    )


def require_room() -> None:
    """Raise unless PoCL can write, or it would abort. A deleted folder is made again."""
    try:
        _require_usable(scratch_folder())
    except OSError as error:
        raise DeviceError(f"kernels cannot be built: {error}") from None


def _require_usable(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < _ROOM:
        raise OSError(f"the disk of {folder} is full")
    if sys.platform == "linux" and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise OSError(f"the disk of {folder} is mounted noexec")


def _create(parent: Path) -> Path:
    _require_usable(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    atexit.register(_remove, folder, os.getpid())
    # The lock lasts as long as the process, so a folder without one was left by a kill.
    _lock(folder)
    for other in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _SECONDS_TO_LOCK and (held := _lock(other)):
                shutil.rmtree(other, ignore_errors=True)
                os.close(held)
    return folder


def _lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock, if that can be had."""
    if sys.platform == "win32":
        return None
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
