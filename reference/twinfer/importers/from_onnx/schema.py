"""Holds a node against its schema, so that lowerings may rely on operands and attributes."""

import onnx

from twinfer.errors import GraphError
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import GRAPH_ATTRIBUTES, OnnxNode

_FLAGS = ("allowzero", "ceil_mode", "keepdims", "largest", "layout", "noop_with_empty_axes")
"""Runtimes read any value but 0 and 1 in different ways."""
_VARIADIC = ("Concat", "Einsum", "Max", "Mean", "Min", "Sum")


def require_valid(node: OnnxNode) -> None:
    """Hold `node` to the standard's checker, and to the rules that the checker leaves out."""
    if node.kind in GRAPH_ATTRIBUTES:
        _require_control_flow(node)
        return
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": node.opset}
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.domain = ""
    try:
        onnx.checker.check_node(proto, context)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ValueError,
        RuntimeError,
    ) as error:
        raise GraphError(str(error).partition("\n")[0]) from None
    require(node.kind not in _VARIADIC or all(node.inputs), "an operand is left out")
    for attribute in proto.attribute:
        name = attribute.name
        require(not attribute.ref_attr_name, f"{name} refers to an attribute of no function")
        require(name not in _FLAGS or attribute.i in (0, 1), f"{name} must be 0 or 1")


def _require_control_flow(node: OnnxNode) -> None:
    """The checker would need the names that the subgraphs read outside, so this stands in."""
    operands = [*node.proto.input]
    if node.kind == "If":
        require(len(operands) == 1, "it takes one condition")
    elif node.kind == "Loop":
        require(len(operands) >= 2, "it takes a trip count and a condition, which may be empty")
        operands = operands[2:]
    elif node.opset < 9:
        operands = operands[1:]
    require(all(operands), "an operand is left out")
    for name in GRAPH_ATTRIBUTES[node.kind]:
        require(isinstance(node.get(name), onnx.GraphProto), f"{name} must be a graph")
