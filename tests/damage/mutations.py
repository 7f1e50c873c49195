"""Damage to a file's bytes, and to its fields so that it still parses."""

import contextlib
import copy
import math
import random

import flatbuffers
import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from google.protobuf.message import Message

from damage.seeds import SEEDS
from twinfer.importers.from_onnx import reader as onnx_reader
from twinfer.importers.from_tflite import reader as tflite_reader

_SMALL = [-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 9]
_LARGE = [127, 255, 1000, 2**16, 2**20, 2**24, 2**31 - 1, -(2**31), 2**32, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-45, 1e-20, 1e6, 3e38, -3e38, math.inf, math.nan]
_TEXTS = ["", "../weights.bin", "-1", "9" * 30, "*/ } #error\n", "é\0", "ab,ba->aab", "...,...->"]
_TEXTS += ["SAME_UPPER", "VALID", "wrap", "reflect", "cubic", "CRD", "not_larger"]
_ONNX_KINDS = sorted({*onnx_reader.LOWERINGS, "Constant", "If", "Shrink", "RotaryEmbedding"})
_TFLITE_CODES = sorted(
    getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
    for kind in tflite_reader.LOWERINGS
)


def damaged(number):
    """The format and the content of damaged file `number`."""
    draw = random.Random(number)
    form = ("onnx", "tflite")[number % 2]
    content = draw.choice(SEEDS[form])()
    mutate = _bytes if draw.random() < 0.3 else {"onnx": _onnx, "tflite": _tflite}[form]
    while (result := mutate(content, draw, draw.choice([1, 1, 1, 2, 2, 4]))) == content:
        pass
    return form, result


def _bytes(content, draw, count):
    data = bytearray(content)
    for _ in range(count):
        # Weights fill the middle of a file, and its structure lies at the ends.
        reach = min(len(data), draw.choice([200, 800, len(data)]))
        at = draw.choice([draw.randint(0, reach), len(data) - draw.randint(0, reach)])
        match draw.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + draw.randint(1, 8)]
            case 2:
                data[at:at] = draw.randbytes(draw.randint(1, 8))
            case 3 | 4:
                at -= at % 4
                data[at : at + 4] = (draw.choice(_SMALL + _LARGE) % 2**32).to_bytes(4, "little")
            case _:
                data[at : at + 1] = [byte ^ 1 << draw.randrange(8) for byte in data[at : at + 1]]
    return bytes(data)


def _other(value, draw, texts=()):
    """Another value of the same sort."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw.choice(draw.choice([_SMALL, _SMALL, _LARGE, [value - 1, value + 1, -value]]))
    if isinstance(value, float):
        return draw.choice(_FLOATS)
    text = draw.choice(draw.choice([_TEXTS, texts or _TEXTS]))
    return text.encode() if isinstance(value, bytes) else text


def _edit(entries, draw, texts=()):
    """Drop, repeat, swap or change an entry of a list."""
    at, other = (draw.randrange(len(entries)) for _ in range(2))
    is_plain = isinstance(entries[at], int | float | str | bytes)
    match draw.randrange(8 if is_plain else 3):
        case 0:
            del entries[at]
        case 1:
            entries.append(copy.deepcopy(entries[at]))
        case 2:
            entries[at], entries[other] = entries[other], entries[at]
        case _:
            entries[at] = _other(entries[at], draw, texts)


def _elements(data, dtype, draw):
    """The bytes of a tensor, with one element changed."""
    array = np.frombuffer(data[: len(data) - len(data) % dtype.itemsize], dtype).copy()
    if array.size:
        at = draw.randrange(array.size)
        with np.errstate(all="ignore"):
            array[at] = np.array(_other(array[at].item(), draw)).astype(dtype)
    return array.tobytes()


def _onnx(content, draw, count):
    model = onnx.ModelProto.FromString(content)
    for _ in range(count):
        messages = [*_messages(model)]
        nodes = [x for x in messages if isinstance(x, onnx.NodeProto)]
        tensors = [x for x in messages if isinstance(x, onnx.TensorProto) and x.raw_data]
        names = [name for node in nodes for name in (*node.input, *node.output, node.op_type)]
        # Protobuf refuses a value that its field cannot hold, and onnx a type that it lacks.
        with contextlib.suppress(ValueError, KeyError):
            match draw.randrange(10):
                case 0 if nodes:
                    draw.choice(nodes).op_type = draw.choice(_ONNX_KINDS)
                case 1 | 2 if tensors:
                    tensor = draw.choice(tensors)
                    if (
                        dtype := onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                    ).kind in "fiu":
                        tensor.raw_data = _elements(tensor.raw_data, dtype, draw)
                case 3 if nodes:
                    _add_attribute(draw.choice(nodes), draw)
                case _:
                    _edit_message(draw.choice(messages), draw, names)
    return model.SerializeToString()


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _messages(inner)


def _edit_message(message, draw, names):
    if not message.ListFields():
        return
    field, value = draw.choice(message.ListFields())
    if isinstance(value, Message) or draw.random() < 0.05:
        message.ClearField(field.name)
    elif isinstance(value, int | float | str | bytes):
        setattr(message, field.name, _other(value, draw, names))
    else:
        entries = [*map(copy.deepcopy, value)]
        _edit(entries, draw, names)
        message.ClearField(field.name)
        getattr(message, field.name).extend(entries)


def _add_attribute(node, draw):
    """One that the operator has, so that it passes the schema."""
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if not known:
        return
    name = draw.choice(sorted(known))
    integers = [_other(1, draw) for _ in range(draw.choice([1, 2, 2, 4]))]
    values = {"INT": integers[0], "INTS": integers, "FLOAT": _other(1.0, draw)}
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    value = values.get(known[name].type.name, _other("", draw))
    node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])


def _tflite(content, draw, count):
    model = schema.ModelT.InitFromPackedBuf(content)
    graph, buffers, codes = model.subgraphs[0], [*model.buffers], [*model.operatorCodes]
    types = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
    stored = [(buffers[x.buffer], np.dtype(types[x.type])) for x in graph.tensors if x.buffer]
    tables = [*_tables(model)]
    for _ in range(count):
        match draw.randrange(10):
            case 0:
                code = draw.choice(codes)
                code.builtinCode = draw.choice(_TFLITE_CODES)
                code.deprecatedBuiltinCode = min(code.builtinCode, 127)
            case 1 | 2 if stored:
                buffer, dtype = draw.choice(stored)
                buffer.data = np.frombuffer(
                    _elements(bytes(np.uint8(buffer.data)), dtype, draw), "u1"
                )
            case _:
                _edit_table(draw.choice(tables), draw)
    builder = flatbuffers.Builder()
    try:
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    except (TypeError, OverflowError):  # A value that its field cannot hold.
        return content
    return bytes(builder.Output())


def _tables(table):
    yield table
    for value in vars(table).values():
        for inner in value if isinstance(value, list) else [value]:
            if hasattr(inner, "Pack"):
                yield from _tables(inner)


def _edit_table(table, draw):
    fields = [(name, value) for name, value in vars(table).items() if value is not None]
    if not fields:
        return
    name, value = draw.choice(fields)
    if isinstance(value, int | float | bytes | str):
        setattr(table, name, _other(value, draw))
    elif hasattr(value, "Pack"):
        setattr(table, name, None)
    elif name == "data":
        table.data = value[: draw.randint(0, len(value))]
    else:
        entries = value.tolist() if isinstance(value, np.ndarray) else value
        if entries:
            _edit(entries, draw)
        setattr(table, name, entries)
