"""Parses an ONNX file, and brings in the tensors whose data lies in other files."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError, Message

from twinfer.errors import ModelError, UnsupportedError
from twinfer.importers.files import Fetch, not_a_model
from twinfer.importers.from_onnx.tensors import admitted_type, stored_bytes
from twinfer.importers.limits import Limits, enforce
from twinfer.importers.translation import blaming


def parse_onnx(content: bytes, fetch: Fetch, limits: Limits) -> onnx.ModelProto:
    """The model in a file's `content`, with its external data."""
    model = _parsed(content)
    with blaming("the external data is invalid"):
        _load_external_data(model, fetch, limits)
    return model


def _parsed(content: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(content)
    except (DecodeError, UnicodeDecodeError):
        raise not_a_model(content) from None
    if not model.HasField("graph"):
        raise not_a_model(content)
    return model


def _load_external_data(model: onnx.ModelProto, fetch: Fetch, limits: Limits) -> None:
    sizes = []
    for tensor in _tensors(model.graph, *model.functions):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            try:
                with blaming(f"constant {tensor.name!r} is invalid"):
                    sizes.append((tensor, stored_bytes(admitted_type(tensor.dims, tensor, limits))))
            except UnsupportedError:
                continue  # The walk refuses it if it is read.
    enforce(limits, "max_total_bytes", sum(size for _, size in sizes), "the external data")
    for tensor, size in sizes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            offset, length = _count(entries, "offset", 0), _count(entries, "length", size)
            if length not in (0, size):  # The standard's tools take 0 as not stated.
                raise ModelError(f"its length is {length}, but the tensor has {size} bytes")
            tensor.raw_data = fetch(location, offset, size)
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


def _tensors(*messages: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in `messages`, at any depth."""
    for message in messages:
        if isinstance(message, onnx.TensorProto):
            yield message
            continue
        for field, content in message.ListFields():
            if field.message_type:
                yield from _tensors(content) if isinstance(content, Message) else _tensors(*content)


def _count(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not (isinstance(text, str) and text.isascii() and text.isdecimal() and len(text) < 20):
        raise ModelError(f"its {key} is {text!r}, not a count of bytes")
    return int(text)
