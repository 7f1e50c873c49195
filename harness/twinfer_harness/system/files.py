"""Writes the user's files: whole, or not at all."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array
from twinfer.whole_files import written_whole
from twinfer_harness.system.destinations import FileKind, standard_stream


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete. A pipe is written as it is."""
    with _writing(path):
        if descriptor := standard_stream(path):
            # A reader such as `head` may leave early.
            with suppress(BrokenPipeError), open(descriptor, "wb", closefd=False) as stream:
                yield stream
        elif path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
        else:
            target = path.resolve()
            with written_whole(target) as stream:
                with suppress(OSError):
                    shutil.copymode(target, stream.name)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror or error}") from None


def require_writable(path: Path, kind: FileKind, sources: Sequence[Path]) -> None:
    """Refuse a path that cannot be written, is one of `sources` or holds another kind of file."""
    if standard_stream(path):
        return
    with _writing(path):
        with suppress(FileNotFoundError):
            path.stat()  # Unlike `exists`, this objects to a loop of links.
        if path.is_dir():
            raise OSError("it is a folder")
        if path.exists():
            if not os.access(path, os.W_OK):
                raise OSError("it is read-only")
            if not path.is_file():
                return
            if any(os.path.exists(source) and path.samefile(source) for source in sources):
                raise OSError("this command reads it")
            if path.stat().st_size and not kind.is_at(path):
                raise OSError(f"it exists, and is not {kind.name}; remove it or name another file")
        folder = path.resolve().parent
        if not folder.is_dir():
            raise OSError("its folder does not exist")
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(b"\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write_array(path: Path, array: Array) -> None:
    content = io.BytesIO()  # NumPy would seek in the stream, which a pipe does not allow.
    np.save(content, array, allow_pickle=False)
    with replacing(path) as stream:
        stream.write(content.getbuffer())


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which cannot take names such as `file`, and adds a suffix to the path."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
