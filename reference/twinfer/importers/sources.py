"""Finds the reader for a model. Each is imported on demand, since the parsers are slow to load."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from twinfer.errors import ArgumentError, GraphError, ModelError
from twinfer.graph.network import Network
from twinfer.importers.files import read_content
from twinfer.importers.limits import Limits, admit_network, default_limits
from twinfer.importers.shapes import DeclaredShape, ShapeSource, resolve_shapes

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Network"

_ZOO = "zoo:"
_TFLITE_IDENTIFIER = b"TFL3"


def read_model(
    source: ModelSource,
    shapes: ShapeSource | None = None,
    *,
    every_tensor: bool = False,
    limits: Limits | None = None,
    signature: str | None = None,
) -> Network:
    """Import a .tflite or .onnx file, "zoo:NAME" or an ONNX model, with its constants folded.

    `shapes` gives the shape of each input that has open dimensions. Raises `ModelError` for an
    unreadable or invalid model, `UnsupportedError` with everything that a valid one lacks, and
    `ArgumentError` if `shapes` does not fit. With `every_tensor`, each name in the model is an
    output, including those of aliases and of folded constants, and an ONNX constant that runtimes
    round differently keeps its nodes. `limits` bounds the model's size. `signature` chooses among
    those of a TFLite file.
    """
    shapes = {} if shapes is None else shapes
    limits = default_limits() if limits is None else limits
    if not isinstance(limits, Limits):
        raise ArgumentError(f"limits must be a twinfer.Limits, not {type(limits).__name__}")
    if isinstance(source, str | os.PathLike) and not is_zoo_name(source):
        try:
            return _read_file(Path(source), shapes, every_tensor, limits, signature)
        except ModelError as error:
            misfit = shapes and isinstance(error.__cause__, GraphError)
            hint = "; check that the model takes the shapes given" if misfit else ""
            raise ModelError(f"{os.fspath(source)}: {error}{hint}") from error.__cause__
    _refuse_signature(signature)
    if isinstance(source, Network):
        fixed = {name: DeclaredShape(source.types[name].shape) for name in source.inputs}
        resolve_shapes(fixed, shapes, source.signature)
        admit_network(limits, source)
        names = {name: name for name in source.types} | dict(source.outputs)
        return replace(source, outputs=names) if every_tensor else source
    if isinstance(source, str):
        from twinfer.importers import zoo

        source = zoo.generate(source.removeprefix(_ZOO))
    return _read_proto(source, shapes, every_tensor, limits)


def model_files(source: ModelSource) -> list[Path]:
    """Every file that loading `source` would read: the model's own, then its external data.

    No weights are decoded. A file that is no valid model is the only one, and loading says why.
    """
    if not isinstance(source, str | os.PathLike) or is_zoo_name(source):
        return []
    path, locations = Path(source), []
    with contextlib.suppress(ModelError, GraphError):
        content = read_content(path, default_limits())
        if content[4:8] == _TFLITE_IDENTIFIER:
            from twinfer.importers.from_tflite import flatbuffer

            locations = flatbuffer.external_locations(content)
        elif b"location" in content:  # The key under which a tensor names its file.
            from twinfer.importers.from_onnx import external

            locations = external.external_locations(content)
    names = (name for name in dict.fromkeys(locations) if name and "\0" not in name)
    return [path, *(path.parent / name for name in names)]


def is_zoo_name(source: ModelSource) -> bool:
    return isinstance(source, str) and source.startswith(_ZOO)


def _read_proto(source: object, shapes: ShapeSource, every_tensor: bool, limits: Limits) -> Network:
    import onnx

    from twinfer.importers.from_onnx.reader import read_onnx

    if not isinstance(source, onnx.ModelProto):
        raise ArgumentError(
            'a model is a path, "zoo:NAME", an onnx.ModelProto or a Network, '
            f"not {type(source).__name__}"
        )
    return read_onnx(source, shapes, limits, every_tensor=every_tensor)


def _refuse_signature(signature: str | None) -> None:
    if signature is not None:
        raise ArgumentError(f"there is no signature {signature!r}: only TFLite files have any")


def _read_file(
    path: Path, shapes: ShapeSource, every_tensor: bool, limits: Limits, signature: str | None
) -> Network:
    content = read_content(path, limits)
    if content[4:8] == _TFLITE_IDENTIFIER:
        from twinfer.importers.from_tflite.reader import read_tflite

        return read_tflite(
            content, shapes, limits, path=path, signature=signature, every_tensor=every_tensor
        )
    from twinfer.importers.from_onnx.external import parse_onnx
    from twinfer.importers.from_onnx.reader import read_onnx

    model = parse_onnx(content, path, limits)
    del content
    _refuse_signature(signature)
    return read_onnx(model, shapes, limits, every_tensor=every_tensor)
