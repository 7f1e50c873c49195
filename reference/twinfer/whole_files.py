"""Writes a file so that readers see all of it or none of it."""

import functools
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DRAFT = ".twinfer-{}.part"


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """A stream into a draft, which takes the place of `path` when the block ends well.

    A draft that a kill leaves behind is removed by the next process that writes in its folder.
    """
    _remove_abandoned_drafts(path.parent)
    with _locked_draft(path.parent) as draft:
        with draft.open("wb") as stream:
            yield stream
        draft.replace(path)


@contextmanager
def _locked_draft(folder: Path) -> Iterator[Path]:
    while True:
        draft = folder / _DRAFT.format(secrets.token_hex(8))
        try:
            draft.touch(exist_ok=False)
            # Until the lock is held, another process may take the draft for an abandoned one.
            with _lock(draft, wait=True):
                if draft.exists():
                    yield draft
                    return
        finally:
            draft.unlink(missing_ok=True)


@functools.cache
def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts that no writer holds. A large folder is slow to list, so do it once."""
    for draft in folder.glob(_DRAFT.format("*")):
        with suppress(OSError), _lock(draft, wait=False) as is_held:
            if is_held:
                draft.unlink()


@contextmanager
def _lock(path: Path, wait: bool) -> Iterator[bool]:
    """Whether the file's lock is now held. Not every file system has locks."""
    with ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                file = stack.enter_context(path.open("r+b"))
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = True
        yield is_held
