"""Small generated TFLite models, and LiteRT's reference kernels as their judge."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from support.operands import Input
from twinfer import Quantization

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
_LAST_BYTE_SIZED_CODE = 127
_FIRST_VERSIONS = {"BROADCAST_TO": 2}


def options(table, **fields):
    """An options table, such as `options("Conv2D", strideH=2)`."""
    return getattr(schema, f"{table}OptionsT")(**fields)


def tensor_type(dtype):
    return getattr(schema.TensorType, np.dtype(dtype).name.upper())


@dataclass(frozen=True)
class Scaled:
    """A quantised operand: an `Input` or an array. For a result, `value` is a type."""

    value: object
    scale: object
    zero_point: int = 0
    axis: int = 0

    @property
    def table(self):
        scales = np.atleast_1d(self.scale).tolist()
        return schema.QuantizationParametersT(
            scale=scales, zeroPoint=[self.zero_point] * len(scales), quantizedDimension=self.axis
        )


def _unscaled(x):
    return (x.value, {"quantization": x.table}) if isinstance(x, Scaled) else (x, {})


class TfliteWriter:
    """Builds a model of one subgraph. Tensors are known by their indices."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()]
        )

    def tensor(self, name, shape=(), dtype="float32", **fields):
        self.graph.tensors.append(
            schema.TensorT(list(shape), tensor_type(dtype), name=name, **fields)
        )
        return len(self.graph.tensors) - 1

    def input(self, name, shape, dtype="float32", **fields):
        self.graph.inputs.append(self.tensor(name, shape, dtype, **fields))
        return self.graph.inputs[-1]

    def constant(self, name, array, **fields):
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        buffer = len(self.model.buffers) - 1
        return self.tensor(name, array.shape, array.dtype, buffer=buffer, **fields)

    def operator(self, kind, inputs, outputs, table=None):
        """A `kind` that is not a builtin operator is a custom one."""
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(min(number, _LAST_BYTE_SIZED_CODE), builtinCode=number)
        code.version = _FIRST_VERSIONS.get(kind, 1)
        code.customCode = kind if number == schema.BuiltinOperator.CUSTOM else None
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs)
        if table is not None:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(table).__name__[:-1])
            operator.builtinOptions = table
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)

    def finish(self, *outputs):
        self.graph.outputs = list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def single_operator(kind, *operands, table=None, outputs=1, dtype="float32", shape=()):
    """A model of one operator, and its inputs.

    An operand is an `Input`, an array, a list or number that stands for int32, or None.
    An operand and `dtype` may be `Scaled`. A list of types gives one for each result.
    """
    writer, inputs, indices = TfliteWriter(), {}, []
    for position, (x, fields) in enumerate(map(_unscaled, operands)):
        name = f"x{position}"
        if isinstance(x, Input):
            inputs[name] = x.array
            indices.append(writer.input(name, x.array.shape, x.array.dtype, **fields))
        elif x is None:
            indices.append(-1)
        else:
            array = x if isinstance(x, np.ndarray) else np.array(x, np.int32)
            indices.append(writer.constant(name, array, **fields))
    types = map(_unscaled, dtype if isinstance(dtype, list) else [dtype] * outputs)
    results = [writer.tensor(f"y{i}", shape, y, **fields) for i, (y, fields) in enumerate(types)]
    writer.operator(kind, indices, results, table)
    return writer.finish(*results), inputs


def with_signatures(**kinds):
    """A model with a signature from `x` to `y` for each key, made of one operator."""
    writer = TfliteWriter()
    writer.model.subgraphs, writer.model.signatureDefs = [], []
    for index, (key, kind) in enumerate(kinds.items()):
        writer.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[1], operators=[])
        x = writer.input(f"{key}_x:0", [2], shapeSignature=[-1])
        y = writer.tensor(f"{key}_y:0", [2], shapeSignature=[-1])
        writer.operator(kind, [x], [y])
        ends = [schema.TensorMapT("x", x)], [schema.TensorMapT("y", y)]
        writer.model.signatureDefs.append(schema.SignatureDefT(*ends, key, index))
        writer.model.subgraphs.append(writer.graph)
    return writer.finish(y)


def run_litert(content, inputs, *, every_tensor=False):
    """The model's outputs by name, or with `every_tensor` all that have a name."""
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=every_tensor,
    )
    slots = {entry["name"]: entry["index"] for entry in interpreter.get_input_details()}
    for name, array in inputs.items():
        interpreter.resize_tensor_input(slots[name], array.shape)
    interpreter.allocate_tensors()
    for name, array in inputs.items():
        interpreter.set_tensor(slots[name], array)
    interpreter.invoke()
    entries = interpreter.get_tensor_details() if every_tensor else interpreter.get_output_details()
    return {e["name"]: interpreter.get_tensor(e["index"]) for e in entries if e["name"]}


def litert_quantizations(content):
    """The quantisation of each tensor, as LiteRT reads it."""
    found = {}
    for entry in Interpreter(model_content=content).get_tensor_details():
        scales, zero_points, axis = (
            entry["quantization_parameters"][key]
            for key in ("scales", "zero_points", "quantized_dimension")
        )
        per_axis = axis if len(scales) > 1 else None
        quantization = Quantization(tuple(scales.tolist()), tuple(zero_points.tolist()), per_axis)
        found[entry["name"]] = quantization if len(scales) else None
    return found
