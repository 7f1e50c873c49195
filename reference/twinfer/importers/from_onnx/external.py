"""Parses an ONNX file, and brings in the tensors whose data lies in other files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from twinfer.errors import ModelError, UnsupportedError
from twinfer.importers.files import not_a_model, read_external
from twinfer.importers.from_onnx.tensors import declared_type
from twinfer.importers.limits import Limits, enforce
from twinfer.importers.translation import blaming


def parse_onnx(content: bytes, path: Path, limits: Limits) -> onnx.ModelProto:
    """The model in the `content` of the file at `path`, with its external data."""
    model = _parsed(content)
    with blaming("the external data is invalid"):
        _load_external_data(model, path, limits)
    return model


def _parsed(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except (DecodeError, UnicodeDecodeError):
        raise not_a_model(content) from None
    if not model.HasField("graph"):
        raise not_a_model(content)
    return model


def _load_external_data(model: onnx.ModelProto, path: Path, limits: Limits) -> None:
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
            if length not in (0, size):  # The standard's tools take 0 as not stated.
                raise ModelError(f"its length is {length}, but the tensor has {size} bytes")
            tensor.raw_data = read_external(path, location, offset, size)
        except ModelError as error:
            raise ModelError(
                f"the external data {location!r} of {tensor.name!r}: {error}"
            ) from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def external_locations(content: bytes) -> list[str]:
    """The files that the tensors of the model in `content` name."""
    return [
        entry.value
        for tensor in _tensors(_parsed(content))
        for entry in tensor.external_data
        if entry.key == "location" and isinstance(entry.value, str)
    ]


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
