"""Writes the user's files: whole, or not at all."""

import os
import secrets
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array

STDOUT = Path("-")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete. A pipe is written as it is."""
    with _writing(path):
        if descriptor := _standard_stream(path):
            # A reader such as `head` may leave early.
            with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as stream:
                yield stream
        elif path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
        else:
            with _draft_for(path) as (draft, target):
                with draft.open("xb") as stream:
                    with suppress(OSError):
                        shutil.copymode(target, draft)
                    yield stream
                    stream.flush()
                    os.fsync(stream.fileno())
                draft.replace(target)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def _draft_for(path: Path) -> Iterator[tuple[Path, Path]]:
    """An unused name beside the file that `path` leads to, and that file."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        yield draft, target
    finally:
        draft.unlink(missing_ok=True)


def _standard_stream(path: Path) -> int | None:
    """Replacing the file behind /dev/stdout would lose all else that is written there."""
    if path == STDOUT:
        return 1
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def require_writable(path: Path | None, *sources: str | Path | None) -> None:
    """Fail before the work whose result would be lost, or would replace one of its `sources`."""
    if path is None or _standard_stream(path):
        return
    with _writing(path):
        with suppress(FileNotFoundError):
            path.stat()  # Unlike `exists`, this objects to a loop of links.
        if path.is_dir():
            raise OSError("it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError("it is read-only")
        if path.exists() and not path.is_file():
            return
        if path.exists() and any(x and os.path.exists(x) and path.samefile(x) for x in sources):
            raise OSError("this command reads it")
        with _draft_for(path) as (draft, _):
            if not draft.parent.is_dir():
                raise OSError("its folder does not exist")
            draft.write_bytes(b"\n")


def withdraw_report(path: Path | None) -> None:
    """Remove an earlier run's JSON report, whose verdict would pass for that of a failed run."""
    with suppress(OSError):
        if path and path.is_file() and not _standard_stream(path):
            with path.open("rb") as stream:
                head = stream.read(4096)
            if b'"format_version"' in head and b'"verdict"' in head:
                path.resolve().unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which cannot take names such as `file`, and adds a suffix to the path."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
