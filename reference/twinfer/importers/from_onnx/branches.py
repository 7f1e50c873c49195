"""`If` on a condition that is known at load, as exporters write it for a test of a shape."""

from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.functions import Finder, lower_inner_nodes
from twinfer.importers.from_onnx.node import OnnxNode, initializers
from twinfer.importers.from_onnx.tensors import to_array
from twinfer.importers.value import Value
from twinfer.importers.wiring import in_order


def chosen_branch(find: Finder, node: OnnxNode, condition: Value, *captured: Value) -> list[Value]:
    """The results of the branch that `condition` picks. `find` gives the lowerings of its nodes."""
    graph = node.get("then_branch" if condition.scalar("a condition") else "else_branch")
    require(len(graph.output) == len(node.outputs), f"its branch has {len(graph.output)} results")
    values: dict[str, Value | None] = dict(zip(node.inputs, (condition, *captured)))
    builder = condition.builder
    for name, tensor in initializers(graph).items():
        values[name] = Value.of(builder, to_array(tensor, builder.limits))
    nodes = in_order([OnnxNode.of(proto, node.opset) for proto in graph.node])
    lower_inner_nodes(nodes, values, find, "branch")
    for entry in graph.output:
        require(values.get(entry.name), f"no input, constant or earlier node gives {entry.name!r}")
    return [value for entry in graph.output if (value := values[entry.name])]
