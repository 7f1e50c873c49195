"""Finds the reader for a model. Each is imported on demand, since the parsers are slow to load."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from twinfer.errors import ArgumentError, GraphError, ModelError
from twinfer.graph.network import Network
from twinfer.importers.shapes import DeclaredShape, Shapes, resolve_shapes

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Network"

_ZOO = "zoo:"
_TFLITE_IDENTIFIER = b"TFL3"


def read_model(
    source: ModelSource, shapes: Shapes | None = None, *, every_tensor: bool = False
) -> Network:
    """Import a .tflite or .onnx file, "zoo:NAME" or an ONNX model, with its constants folded.

    `shapes` gives the shape of each input that has open dimensions. Raises `ModelError` for an
    unreadable or invalid model, `UnsupportedError` with everything that a valid one lacks, and
    `ArgumentError` if `shapes` does not fit. With `every_tensor`, each name in the model is an
    output, including those of aliases and of folded constants.
    """
    shapes = {} if shapes is None else shapes
    if isinstance(source, Network):
        fixed = {name: DeclaredShape(source.types[name].shape) for name in source.inputs}
        resolve_shapes(fixed, shapes)
        names = {name: name for name in source.types} | dict(source.outputs)
        return replace(source, outputs=names) if every_tensor else source
    if isinstance(source, str) and is_zoo_name(source):
        from twinfer.importers import zoo

        return _read_proto(zoo.generate(source.removeprefix(_ZOO)), shapes, every_tensor)
    if not isinstance(source, str | os.PathLike):
        return _read_proto(source, shapes, every_tensor)
    try:
        return _read_file(Path(source), shapes, every_tensor)
    except ModelError as error:
        misfit = shapes and isinstance(error.__cause__, GraphError)
        hint = "; check that the model takes the shapes given" if misfit else ""
        raise ModelError(f"{os.fspath(source)}: {error}{hint}") from error.__cause__


def is_zoo_name(source: ModelSource) -> bool:
    return isinstance(source, str) and source.startswith(_ZOO)


def _read_proto(source: object, shapes: Shapes, every_tensor: bool) -> Network:
    import onnx

    from twinfer.importers.from_onnx.reader import read_onnx

    if not isinstance(source, onnx.ModelProto):
        raise ArgumentError(
            'a model is a path, "zoo:NAME", an onnx.ModelProto or a Network, '
            f"not {type(source).__name__}"
        )
    return read_onnx(source, shapes, every_tensor=every_tensor)


def _read_file(path: Path, shapes: Shapes, every_tensor: bool) -> Network:
    content = _content(path)
    if content[4:8] == _TFLITE_IDENTIFIER:
        from twinfer.importers.from_tflite.reader import read_tflite

        return read_tflite(content, shapes, every_tensor)

    from twinfer.importers.from_onnx.reader import parse_onnx, read_onnx

    return read_onnx(parse_onnx(content, path.parent), shapes, every_tensor=every_tensor)


def _content(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise ModelError("this is a directory; give a .onnx or .tflite file")
        content = path.read_bytes()
    except FileNotFoundError:
        raise ModelError("there is no such file") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"the file cannot be read: {error}") from None
    if not content:
        raise ModelError("the file is empty")
    if content.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer; fetch the model with `git lfs pull`")
    return content
