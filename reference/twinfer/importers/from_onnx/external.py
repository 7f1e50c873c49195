"""Tensors whose data lies in other files, which must be inside the model's folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

import onnx

from twinfer.errors import ModelError, UnsupportedError
from twinfer.importers.files import read_part, reading
from twinfer.importers.from_onnx.tensors import declared_type
from twinfer.importers.limits import Limits, enforce
from twinfer.importers.translation import blaming


def load_external_data(model: onnx.ModelProto, path: Path, limits: Limits) -> None:
    """Bring all external data into `model`, which was read from `path`."""
    sizes, total = [], 0
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            try:
                with blaming(f"constant {tensor.name!r} is invalid"):
                    sizes.append((tensor, declared_type(tensor, limits).nbytes))
            except UnsupportedError:
                continue  # The walk refuses it if it is read.
            total += sizes[-1][1]
    enforce(limits, "max_total_bytes", total, "the external data")
    for tensor, size in sizes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            offset, length = _count(entries, "offset", 0), _count(entries, "length", size)
            if length != size:
                raise ModelError(f"its length is {length}, but the tensor has {size} bytes")
            tensor.raw_data = read_part(_inside(path, location), offset, size)
        except ModelError as error:
            raise ModelError(
                f"the external data {location!r} of {tensor.name!r}: {error}"
            ) from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = [node for function in model.functions for node in function.node]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    yield from _of_graph(model.graph)
    yield from _of_attributes(attributes)


def _of_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _of_attributes(attribute for node in graph.node for attribute in node.attribute)


def _of_attributes(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _of_graph(attribute.g)


def _count(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not (isinstance(text, str) and text.isascii() and text.isdecimal() and len(text) < 20):
        raise ModelError(f"its {key} is {text!r}, not a count of bytes")
    return int(text)


def _inside(model: Path, location: str) -> Path:
    """Links are followed first. A model that is itself a link also owns its target's folder.

    That is how a download cache lays files out.
    """
    if not isinstance(location, str) or not location:
        raise ModelError("it names no file")
    either_way = PureWindowsPath(location)
    if either_way.anchor or ".." in either_way.parts:
        raise ModelError("the path must be relative and stay inside the model's folder")
    with reading():
        target, *folders = (
            Path(os.path.realpath(path)) for path in (model.parent / location, model.parent, model)
        )
    if not (target.is_relative_to(folders[0]) or target.is_relative_to(folders[1].parent)):
        raise ModelError("a symbolic link leads out of the model's folder")
    return target
