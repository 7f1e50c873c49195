"""Reads and writes the user's files."""

import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete. A pipe is written as it is."""
    try:
        if descriptor := _standard_stream(path):
            with open(descriptor, "wb", closefd=False) as stream:
                yield stream
            return
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        target = path.resolve()
        draft = target.with_name(f".{secrets.token_hex(8)}.part")
        try:
            with draft.open("xb") as stream:
                yield stream
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None


def _standard_stream(path: Path) -> int | None:
    """Replacing the file behind /dev/stdout would lose all else that is written there."""
    for descriptor in 1, 2:
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def require_writable(path: Path | None, *sources: str | Path | None) -> None:
    """Fail before the work whose result would be lost, or would replace one of its `sources`."""
    for source in filter(None, sources):
        with suppress(OSError):
            if path is not None and path.is_file() and path.samefile(source):
                raise ArgumentError(f"cannot write {path}: this command reads it")
    if path is not None and (path.is_dir() or not path.absolute().parent.is_dir()):
        cause = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise ArgumentError(f"cannot write {path}: {cause}")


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


def read_arrays(path: Path) -> dict[str, Array]:
    """The named arrays of a `.npz` file, in native byte order. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                arrays[name.removesuffix(".npy")] = array.astype(array.dtype.newbyteorder("="))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except (
        ValueError,
        EOFError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        advice = "save the inputs by name with numpy.savez"
        raise ArgumentError(f"{path} is not a .npz file of arrays ({error}); {advice}") from None
    return arrays
