"""Small generated TFLite models, and LiteRT's reference kernels as their judge."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from support.operands import Input

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
_LAST_BYTE_SIZED_CODE = 127
_FIRST_VERSIONS = {"BROADCAST_TO": 2}


def options(table, **fields):
    """An options table, such as `options("Conv2D", strideH=2)`."""
    return getattr(schema, f"{table}OptionsT")(**fields)


def tensor_type(dtype):
    return getattr(schema.TensorType, np.dtype(dtype).name.upper())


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

    def constant(self, name, array):
        self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(name, array.shape, array.dtype, buffer=len(self.model.buffers) - 1)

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


def single_operator(kind, *operands, table=None, outputs=1, dtype="float32"):
    """A model of one operator, and its inputs.

    An operand is an `Input`, an array, a list or number that stands for int32, or None.
    """
    writer, inputs, indices = TfliteWriter(), {}, []
    for position, x in enumerate(operands):
        name = f"x{position}"
        if isinstance(x, Input):
            inputs[name] = x.array
            indices.append(writer.input(name, x.array.shape, x.array.dtype))
        elif x is None:
            indices.append(-1)
        else:
            array = x if isinstance(x, np.ndarray) else np.array(x, np.int32)
            indices.append(writer.constant(name, array))
    results = [writer.tensor(f"y{i}", dtype=dtype) for i in range(outputs)]
    writer.operator(kind, indices, results, table)
    return writer.finish(*results), inputs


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
