"""Holds a node against its schema, so that lowerings may rely on operands and attributes."""

import onnx

from twinfer.errors import GraphError
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.node import OnnxNode

_FLAGS = ("allowzero", "ceil_mode", "keepdims", "largest", "layout", "noop_with_empty_axes")
"""Runtimes read any value but 0 and 1 in different ways."""
_VARIADIC = ("Concat", "Einsum", "Max", "Mean", "Min", "Sum")


def require_valid(node: OnnxNode) -> None:
    """Hold `node` to the standard's checker, and to the rules that the checker leaves out."""
    if node.kind == "If":
        _require_branches(node)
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


def _require_branches(node: OnnxNode) -> None:
    """Check an `If` by hand: the checker would need the names that its branches read outside."""
    require(len(node.proto.input) == 1 and all(node.inputs), "it takes one condition")
    for name in ("then_branch", "else_branch"):
        require(isinstance(node.get(name), onnx.GraphProto), f"{name} must be a graph")
