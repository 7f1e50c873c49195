"""Collects what native code prints, which Python's own redirection does not see."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_LAST_BYTES = 600
_LAST_LINES = 3


@contextmanager
def output_into(path: Path) -> Iterator[None]:
    """Send this process's stdout and stderr to a file, which a crash leaves readable."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("wb") as stream:
        for descriptor in saved:
            os.dup2(stream.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


@contextmanager
def captured_output() -> Iterator[Callable[[], str]]:
    """Gives the function that reads all output so far."""
    with tempfile.NamedTemporaryFile(prefix="twinfer-") as log, output_into(Path(log.name)):
        yield lambda: log.read().decode(errors="replace")


def with_last_words(message: str, log: Path) -> str:
    """`message`, and the last lines of `log` if it has any."""
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - _LAST_BYTES))
        lines = map(str.strip, stream.read().decode(errors="replace").splitlines())
    words = " | ".join(list(filter(None, lines))[-_LAST_LINES:])
    return f"{message}; its last words: {words}" if words else message
