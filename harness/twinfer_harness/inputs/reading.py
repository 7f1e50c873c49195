"""Reads what a file or a folder holds. A file is known by its content, and is never unpickled."""

import io
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from twinfer.errors import ArgumentError, GraphError, UnsupportedError
from twinfer.graph.small_types import as_held
from twinfer.graph.types import Array
from twinfer.importers.limits import admit_tensor, default_limits, enforce
from twinfer_harness.inputs.images import IMAGE_START, Picture, read_picture
from twinfer_harness.inputs.raw import RAW_SUFFIXES, RawTensor

_TEST_DATA = re.compile(r"(input|output)_(\d+)", re.IGNORECASE)
_FORMATS = "give a .npy, .npz, ONNX .pb, raw .bin or .raw file, a folder of them, or an image"
_STRANGERS = {
    rb"\s*<(!|\?xml|html)": f"it is an HTML or XML page; {_FORMATS}",
    rb"\x80[\x02-\x05]": "it looks like a pickle, and nothing is unpickled; use numpy.save",
}


@dataclass(frozen=True)
class Entry:
    """One tensor's data, and what its file says about which tensor that is."""

    path: Path
    value: Array | Picture | RawTensor
    name: str | None = None
    """A name that the model must have."""
    hint: str = ""
    """A name that counts only if the model has it."""
    side: str = ""
    """`input` or `output` in ONNX test data, which also has a `position` among those."""
    position: int = 0


def read_entries(spec: str) -> list[Entry]:
    """Read the tensors that `spec` gives, which is PATH or NAME=PATH."""
    name, path = split_spec(spec)
    entries = list(_folder(path)) if os.path.isdir(path) else _file(path)
    if name is None:
        return entries
    chosen = [entry for entry in entries if name in (entry.name, entry.hint)] or entries
    if len(chosen) != 1:
        raise ArgumentError(f"{path} holds {len(entries)} arrays, and none is called {name!r}")
    return [replace(chosen[0], name=name, side="")]


def split_spec(spec: str) -> tuple[str | None, Path]:
    """The name, if any, and the path. Both may hold `=`, so the longest existing path wins."""
    splits: list[tuple[str | None, str]] = [(None, spec)]
    splits += [(spec[: sign.start()], spec[sign.end() :]) for sign in re.finditer("=", spec)]
    existing = (split for split in splits if os.path.exists(os.path.expanduser(split[1])))
    name, path = next(existing, splits[1] if "=" in spec else splits[0])
    if not path:
        raise ArgumentError(f"an input is PATH or NAME=PATH, not {spec!r}")
    return name, Path(os.path.expanduser(path))


def files_of(spec: str) -> list[Path]:
    """Every file that `read_entries` may read for `spec`."""
    _, path = split_spec(spec)
    return _tensor_files(path) if os.path.isdir(path) else [path]


def _tensor_files(folder: Path) -> list[Path]:
    """The files of tensors in `folder`. A raw one gives way to a typed one of the same name."""
    paths = [path for path in sorted(folder.rglob("*")) if not path.name.startswith(".")]
    typed = [path for path in paths if path.suffix.lower() in (".npy", ".pb")]
    stems = {path.with_suffix("") for path in typed}
    raw = [path for path in paths if path.suffix.lower() in RAW_SUFFIXES]
    return typed + [path for path in raw if path.with_suffix("") not in stems]


def _folder(folder: Path) -> Iterator[Entry]:
    """The entries of a folder, in which the tensor `conv/out` is the file `conv/out.npy`."""
    if sets := sorted(filter(Path.is_dir, folder.glob("test_data_set_*"))):
        if len(sets) > 1:
            raise ArgumentError(f"{folder} holds {len(sets)} data sets; give one, as {sets[0]}")
        (folder,) = sets
    paths = _tensor_files(folder)
    if not paths:
        raise ArgumentError(f"the folder {folder} holds no .npy or .pb file, and no raw one")
    for path in paths:
        stem = path.relative_to(folder).with_suffix("").as_posix()
        for entry in _file(path):
            if entry.side:
                yield entry
            elif path.suffix.lower() == ".pb" and entry.hint:
                yield replace(entry, name=entry.hint)
            else:
                yield replace(entry, name=stem)


def _file(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            return _parse(path, file if file.seekable() else io.BytesIO(file.read()))
    except Exception as error:  # The parsers meet damage with errors of every class.
        cause = error.strerror if isinstance(error, OSError) else None
        raise ArgumentError(f"cannot read {path}: {cause or error}") from None


def _parse(path: Path, stream: IO[bytes]) -> list[Entry]:
    head = stream.read(64)
    stream.seek(0)
    if head.startswith(npy.MAGIC_PREFIX):
        return [Entry(path, _npy(stream), hint=path.stem)]
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _npz(path, stream)
    if IMAGE_START.match(head):
        return [Entry(path, read_picture(stream), hint=path.stem)]
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    if path.suffix.lower() in RAW_SUFFIXES:
        enforce(default_limits(), "max_tensor_bytes", stream.seek(0, os.SEEK_END), "its content")
        stream.seek(0)
        return [_with_position(Entry(path, RawTensor(stream.read()), hint=path.stem))]
    if not head:
        raise ValueError("it is empty")
    for start, cause in _STRANGERS.items():
        if re.match(start, head, re.IGNORECASE):
            raise ValueError(cause)
    if path.suffix.lower() != ".pb":
        raise ValueError(f"its format is unknown; {_FORMATS}")
    return [_with_position(_tensor_proto(path, stream))]


def _with_position(entry: Entry) -> Entry:
    """`entry` with the side and position that a file name such as `input_0.pb` gives."""
    if place := _TEST_DATA.fullmatch(entry.path.stem):
        return replace(entry, side=place[1].lower(), position=int(place[2]))
    return entry


def _npy(stream: IO[bytes]) -> Array:
    """Read a .npy array, once its header is within the limits: it could ask for terabytes."""
    with _as_damage():
        is_version_1 = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = header(stream)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and nothing is unpickled")
    admit_tensor(default_limits(), shape, dtype, "its array")
    stream.seek(0)
    with _as_damage():
        array = npy.read_array(stream, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"the array is damaged or cut short ({error})") from None


def _npz(path: Path, stream: IO[bytes]) -> list[Entry]:
    entries = []
    try:
        with zipfile.ZipFile(stream) as archive:
            size = sum(info.file_size for info in archive.infolist())
            enforce(default_limits(), "max_total_bytes", size, "its content")
            for info in archive.infolist():
                with archive.open(info) as member:
                    entries.append(Entry(path, _npy(member), info.filename.removesuffix(".npy")))
    except (ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"it is not a .npz file of arrays: {error}") from None
    if [entry.name for entry in entries] == ["arr_0"]:  # As `numpy.savez` calls a nameless one.
        return [replace(entries[0], name=None, hint="arr_0")]
    return entries


def _tensor_proto(path: Path, stream: IO[bytes]) -> Entry:
    import onnx  # It takes long to import.
    from google.protobuf.message import DecodeError

    from twinfer.importers.from_onnx.tensors import to_array

    try:
        tensor = onnx.load_tensor_from_string(stream.read())
        if tensor.data_location == tensor.EXTERNAL:
            raise ValueError("its data lies in another file")
        return Entry(path, as_held(to_array(tensor, default_limits())), hint=tensor.name)
    except (ValueError, DecodeError, GraphError, UnsupportedError) as error:
        raise ValueError(f"it is not an ONNX tensor that twinfer reads ({error})") from None
