"""Reads the files of a model, and says what one is if it is no model."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TypeAlias

from twinfer.errors import ModelError
from twinfer.importers.limits import Limits, enforce

_LFS_POINTER = b"version https://git-lfs"
_PICKLE = "twinfer never unpickles, so export the model to ONNX"
_SIGNATURES: dict[tuple[bytes, ...], str] = {
    (_LFS_POINTER,): "a Git LFS pointer; fetch the model with `git lfs pull`",
    (b"/annex/objects/",): "a git-annex pointer; fetch the model with `git annex get`",
    (b"<!doctype html", b"<html", b"<head", b"<body", b"<!--"): (
        "an HTML page; download the raw file, not the page that shows it"
    ),
    (b"<?xml",): "an XML document, perhaps a server's answer to a failed download",
    (b'{"', b"{\n", b"{\r", b'{ "'): "JSON text, perhaps a server's answer to a failed download",
    (b"pk\x03\x04",): f"a zip archive; unpack it, or if it is a PyTorch checkpoint: {_PICKLE}",
    (b"\x1f\x8b",): "a gzip archive; unpack it",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"a Python pickle; {_PICKLE}",
    (b"\x89hdf",): "an HDF5 file; convert a Keras model to TFLite or ONNX",
    (b"\x93numpy",): "a NumPy array",
}
"""How other files begin, in lower case."""
_HEAD = 1024


class Part(NamedTuple):
    """Some bytes of a file that a model names."""

    location: str
    offset: int
    length: int


Fetch: TypeAlias = Callable[[str, int, int], bytes]
"""Reads a `Part`."""


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ModelError("there is no such file") from None
    except MemoryError:
        raise ModelError("there is not enough memory to read the file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"the file cannot be read: {error}") from None


def regular_size(path: Path) -> int:
    """The size of a regular file. A device or a pipe is refused, since it may never end."""
    with reading():
        status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise ModelError("this is a directory; give a .onnx or .tflite file")
    if not stat.S_ISREG(status.st_mode):
        raise ModelError("this is a device, a pipe or a socket, not a regular file")
    return status.st_size


def read_content(path: Path, limits: Limits) -> bytes:
    size = regular_size(path)
    if not size:
        raise ModelError("the file is empty")
    enforce(limits, "max_total_bytes", size, "the file")
    with reading():
        return path.read_bytes()


def read_external(model: Path, location: str, offset: int, length: int) -> bytes:
    """Part of the file that the model at `model` calls `location`. An empty part needs no file."""
    if not length:
        return b""
    path = _inside_folder(model, location)
    size = regular_size(path)
    with reading(), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"this is {_SIGNATURES[(_LFS_POINTER,)]}")
        if offset + length > size:
            raise ModelError(f"it is truncated: it has {size} bytes, not {offset + length}")
        file.seek(offset)
        return file.read(length)


def _inside_folder(model: Path, location: str) -> Path:
    """The file at `location`, which must lie in the model's folder once links are followed.

    A model that is itself a link also owns its target's folder, as in a download cache.
    """
    if not isinstance(location, str) or not location:
        raise ModelError("it names no file")
    either_way = PureWindowsPath(location)
    if either_way.anchor or ".." in either_way.parts:
        raise ModelError("the path must be relative and stay inside the model's folder")
    with reading():
        target = Path(os.path.realpath(model.parent / location))
        folders = [model.parent.resolve(), model.resolve().parent]
    if not any(map(target.is_relative_to, folders)):
        raise ModelError("a symbolic link leads out of the model's folder")
    return target


def not_a_model(content: bytes) -> ModelError:
    """The error for `content` that neither reader takes."""
    head = content[:_HEAD].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, what in _SIGNATURES.items():
        if head.startswith(signatures):
            return ModelError(f"this is not an ONNX or TFLite model but {what}")
    return ModelError("this is not an ONNX or TFLite model, or it is truncated or damaged")
