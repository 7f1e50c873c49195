"""Small generated ONNX models, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from support.operands import Input


def make_model(nodes, inputs, outputs, constants=None, opset=21):
    """`inputs` maps each name to an array, or to the dimensions of a float32 tensor."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        if isinstance(x, np.ndarray)
        else helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x)
        for name, x in inputs.items()
    ]
    weights = [
        numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def single_node(kind, *operands, opset=21, outputs=1, **attributes):
    """A model of one node, and its inputs. An operand is an `Input`, a constant or None."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands) if name}
    inputs = {name: np.asarray(x.array) for name, x in given.items() if isinstance(x, Input)}
    constants = {name: x for name, x in given.items() if name not in inputs}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(kind, names, results, "subject", **attributes)
    return make_model([node], inputs, results, constants, opset), inputs


def run_onnxruntime(model, inputs):
    """The model's outputs by name, node by node with no graph optimisation."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def with_optional_input():
    """y = x + w, where the input `w` has the initializer [10, 20]."""
    node = helper.make_node("Add", ["x", "w"], ["y"])
    return make_model([node], {"x": [2], "w": [2]}, ["y"], {"w": np.float32([10, 20])})
