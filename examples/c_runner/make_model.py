"""Writes mlp.onnx: three dense layers, in the operators that runner.c has."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTHS = (32, 64, 35, 16)

random, nodes, weights, x = np.random.default_rng(0), [], [], "x"
for layer, (terms, columns) in enumerate(pairwise(WIDTHS)):
    for name, shape in (f"w{layer}", (terms, columns)), (f"b{layer}", columns):
        values = random.standard_normal(shape) / np.sqrt(terms)
        weights.append(numpy_helper.from_array(values.astype(np.float32), name))
    for kind, operands in ("MatMul", [f"w{layer}"]), ("Add", [f"b{layer}"]), ("Relu", []):
        name = f"{kind.lower()}{layer}"
        nodes.append(helper.make_node(kind, [x, *operands], [f"{name}.out"], name))
        x = f"{name}.out"
source = helper.make_tensor_value_info("x", TensorProto.FLOAT, [3, WIDTHS[0]])
result = helper.make_tensor_value_info(x, TensorProto.FLOAT, [3, WIDTHS[-1]])
graph = helper.make_graph(nodes, "mlp", [source], [result], weights)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
onnx.save(model, "mlp.onnx")
