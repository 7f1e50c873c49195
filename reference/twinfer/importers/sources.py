"""Finds the reader for a model. Each is imported on demand, since the parsers are slow to load."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, TypeAlias

from twinfer.errors import ArgumentError, GraphError, ModelError
from twinfer.graph.network import Network, Signature
from twinfer.importers.arguments import Arguments, InputSource
from twinfer.importers.files import Part, read_content, read_external, reading, regular_size
from twinfer.importers.limits import Limits, admit_network, default_limits
from twinfer.importers.shapes import DeclaredShape, Shapes, ShapeSource, resolve_shapes

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Network"


class Reader(Protocol):
    def __call__(self, shapes: ShapeSource, arguments: Arguments | None = None) -> Network: ...


@dataclass(frozen=True)
class ParsedFile:
    """A model's files, in memory."""

    model: "bytes | onnx.ModelProto"
    """A TFLite file, or an ONNX model less its weights."""
    data: Mapping[str, bytes | memoryview]
    """Those weights, by name."""

    @classmethod
    def of(cls, is_onnx: bool, model: memoryview, data: Mapping[str, memoryview]) -> Self:
        """From what `as_bytes` gave."""
        if not is_onnx:
            return cls(bytes(model), data)
        import onnx

        return cls(onnx.load_model_from_string(bytes(model)), data)

    @property
    def is_onnx(self) -> bool:
        return not isinstance(self.model, bytes)

    def as_bytes(self) -> list[bytes | memoryview] | None:
        """The model and then its data, if that is all that an import reads.

        A TFLite model reads its external buffers only as it needs them.
        """
        if isinstance(self.model, bytes):
            from twinfer.importers.from_tflite import flatbuffer

            return None if flatbuffer.external_locations(self.model) else [self.model]
        from google.protobuf.message import EncodeError

        with contextlib.suppress(EncodeError, ValueError):  # Protobuf writes at most 2 GiB.
            return [self.model.SerializeToString(), *self.data.values()]
        return None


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
        parsed = parse_file(source, limits)
        return file_reader(os.fspath(source), parsed, limits, signature, every_tensor)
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
    regular_size(Path(source))
    with reading(), open(source, "rb") as file:
        return file.read(8)[4:] == _TFLITE_IDENTIFIER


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
    if not every_tensor:
        return network
    names = {name: name for name in network.types} | dict(network.outputs)
    inner = network.signature.inner_outputs | (names.keys() - network.outputs.keys())
    return replace(
        network, outputs=names, signature=replace(network.signature, inner_outputs=inner)
    )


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


def parse_file(
    path: str | os.PathLike[str],
    limits: Limits,
    note: Callable[[Part | None, bytes], None] = lambda part, data: None,
) -> ParsedFile:
    """`note` is shown the file's content, and then each external part of an ONNX model."""
    try:
        return _parse_file(Path(path).absolute(), limits, note)
    except ModelError as error:
        raise ModelError(f"{os.fspath(path)}: {error}") from error.__cause__


def _parse_file(
    path: Path, limits: Limits, note: Callable[[Part | None, bytes], None]
) -> ParsedFile:
    def fetch(location: str, offset: int, length: int) -> bytes:
        data = read_external(path, location, offset, length)
        note(Part(location, offset, length), data)
        return data

    content = read_content(path, limits)
    note(None, content)
    if content[4:8] == _TFLITE_IDENTIFIER:
        return ParsedFile(content, {})
    from twinfer.importers.from_onnx.external import parse_onnx
    from twinfer.importers.from_onnx.tensors import detached_weights

    model = parse_onnx(content, fetch, limits)
    del content
    return ParsedFile(*detached_weights(model))


def file_reader(
    name: str, parsed: ParsedFile, limits: Limits, signature: str | None, every_tensor: bool = False
) -> Reader:
    read: Reader
    if isinstance(parsed.model, bytes):
        from twinfer.importers.from_tflite.reader import read_tflite

        read = partial(
            read_tflite,
            parsed.model,
            limits=limits,
            fetch=cache(partial(read_external, Path(name).absolute())),
            signature=signature,
            every_tensor=every_tensor,
        )
    else:
        from twinfer.importers.from_onnx.reader import read_onnx

        _refuse_signature(signature)
        read = partial(
            read_onnx, parsed.model, limits=limits, every_tensor=every_tensor, detached=parsed.data
        )
    return partial(_read_named, name, read)
