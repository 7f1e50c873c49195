"""Oclgrind only prints the faults that it finds. This turns them into errors."""

import atexit
import functools
import os
import tempfile
from pathlib import Path

from twinfer.errors import ExecutionError


@functools.cache
def _log_file() -> Path:
    descriptor, name = tempfile.mkstemp(prefix="twinfer-oclgrind-")
    os.close(descriptor)
    atexit.register(Path(name).unlink, missing_ok=True)
    return Path(name)


class Reports:
    """Make one before the context, which is when Oclgrind reads its settings."""

    def __init__(self) -> None:
        os.environ["OCLGRIND_LOG"] = str(_log_file())
        os.environ["OCLGRIND_MAX_ERRORS"] = str(2**31 - 1)
        os.environ.setdefault("OCLGRIND_DATA_RACES", "1")
        self._seen = 0

    def require_none(self) -> None:
        with _log_file().open("rb") as log:
            log.seek(self._seen)
            first = log.read(4096).decode(errors="replace").strip().partition("\n")[0]
            self._seen = log.seek(0, os.SEEK_END)
        if first:
            raise ExecutionError(f"Oclgrind reports: {first}")
