"""Finds the reader for a model. Each is imported on demand, since the parsers are slow to load."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

from twinfer.errors import ArgumentError, GraphError, ModelError
from twinfer.graph.network import Network, Signature
from twinfer.importers.arguments import Arguments, InputSource
from twinfer.importers.files import read_content, read_external
from twinfer.importers.limits import Limits, admit_network, default_limits
from twinfer.importers.shapes import DeclaredShape, Shapes, ShapeSource, resolve_shapes

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Network"


class Reader(Protocol):
    def __call__(self, shapes: ShapeSource, arguments: Arguments | None = None) -> Network: ...


_ZOO = "zoo:"
_TFLITE_IDENTIFIER = b"TFL3"


def read_model(
    source: ModelSource,
    shapes: ShapeSource | None = None,
    *,
    every_tensor: bool = False,
    limits: Limits | None = None,
    signature: str | None = None,
    inputs: InputSource | None = None,
) -> Network:
    """Import a .tflite or .onnx file, "zoo:NAME" or an ONNX model, with its constants folded.

    `shapes` gives the shape of each input that has open dimensions. Raises `ModelError` for an
    unreadable or invalid model, `UnsupportedError` with everything that a valid one lacks, and
    `ArgumentError` if `shapes` does not fit. With `every_tensor`, each name in the model is an
    output, including those of aliases and of folded constants, and an ONNX constant that runtimes
    round differently keeps its nodes. `limits` bounds the model's size. `signature` chooses among
    those of a TFLite file. A model whose graph depends on what its inputs hold needs `inputs`.
    """
    read = open_model(source, every_tensor=every_tensor, limits=limits, signature=signature)
    return read({} if shapes is None else shapes, Arguments(inputs) if inputs else None)


def open_model(
    source: ModelSource,
    *,
    every_tensor: bool = False,
    limits: Limits | None = None,
    signature: str | None = None,
) -> Reader:
    """Read a model into memory, and return the function that imports it for given shapes."""
    limits = default_limits() if limits is None else limits
    if not isinstance(limits, Limits):
        raise ArgumentError(f"limits must be a twinfer.Limits, not {type(limits).__name__}")
    if isinstance(source, str | os.PathLike) and not is_zoo_name(source):
        try:
            read = _open_file(Path(source), every_tensor, limits, signature)
        except ModelError as error:
            raise ModelError(f"{os.fspath(source)}: {error}") from error.__cause__
        return partial(_read_named, os.fspath(source), read)
    _refuse_signature(signature)
    if isinstance(source, Network):
        return partial(_read_network, source, every_tensor, limits)
    if isinstance(source, str):
        from twinfer.importers import zoo

        source = zoo.generate(source.removeprefix(_ZOO))
    return _open_proto(source, every_tensor, limits)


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


def is_tflite(source: ModelSource) -> bool:
    if not isinstance(source, str | os.PathLike) or is_zoo_name(source):
        return False
    return read_content(Path(source), default_limits())[4:8] == _TFLITE_IDENTIFIER


def is_zoo_name(source: ModelSource) -> bool:
    return isinstance(source, str) and source.startswith(_ZOO)


def _read_named(
    path: str, read: Reader, shapes: ShapeSource, arguments: Arguments | None = None
) -> Network:
    """`read(shapes)`, with the file's name before the message of a `ModelError`."""
    given: Shapes = {}

    def choose(declared: Mapping[str, DeclaredShape], signature: Signature) -> Shapes:
        nonlocal given
        given = shapes(declared, signature) if callable(shapes) else shapes
        return given

    try:
        return read(choose, arguments)
    except ModelError as error:
        misfit = given and isinstance(error.__cause__, GraphError)
        hint = "; check that the model takes the shapes given" if misfit else ""
        raise ModelError(f"{path}: {error}{hint}") from error.__cause__


def _read_network(
    network: Network,
    every_tensor: bool,
    limits: Limits,
    shapes: ShapeSource,
    arguments: Arguments | None = None,
) -> Network:
    fixed = {name: DeclaredShape(network.types[name].shape) for name in network.inputs}
    resolve_shapes(fixed, shapes, network.signature)
    admit_network(limits, network)
    names = {name: name for name in network.types} | dict(network.outputs)
    return replace(network, outputs=names) if every_tensor else network


def _open_proto(source: object, every_tensor: bool, limits: Limits) -> Reader:
    import onnx

    from twinfer.importers.from_onnx.reader import read_onnx

    if not isinstance(source, onnx.ModelProto):
        raise ArgumentError(
            'a model is a path, "zoo:NAME", an onnx.ModelProto or a Network, '
            f"not {type(source).__name__}"
        )
    return partial(read_onnx, source, limits=limits, every_tensor=every_tensor)


def _refuse_signature(signature: str | None) -> None:
    if signature is not None:
        raise ArgumentError(f"there is no signature {signature!r}: only TFLite files have any")


def _open_file(path: Path, every_tensor: bool, limits: Limits, signature: str | None) -> Reader:
    content = read_content(path, limits)
    if content[4:8] == _TFLITE_IDENTIFIER:
        from twinfer.importers.from_tflite.reader import read_tflite

        return partial(
            read_tflite,
            content,
            limits=limits,
            fetch=cache(partial(read_external, path.absolute())),
            signature=signature,
            every_tensor=every_tensor,
        )
    from twinfer.importers.from_onnx.external import parse_onnx
    from twinfer.importers.from_onnx.reader import read_onnx
    from twinfer.importers.from_onnx.tensors import detached_weights

    model = parse_onnx(content, path, limits)
    del content
    _refuse_signature(signature)
    model, detached = detached_weights(model)
    return partial(read_onnx, model, limits=limits, every_tensor=every_tensor, detached=detached)
