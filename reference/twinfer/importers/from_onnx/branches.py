"""`If` on a condition that is known at load, as exporters write it for a test of a shape."""

from collections.abc import Callable

from twinfer.errors import UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.importers.from_onnx.functions import Finder
from twinfer.importers.from_onnx.node import OnnxNode, initializers
from twinfer.importers.from_onnx.tensors import to_array
from twinfer.importers.value import Value
from twinfer.importers.wiring import in_order


def chosen_branch(
    find: Finder,
    require_valid: Callable[[OnnxNode], None],
    node: OnnxNode,
    condition: Value,
    *captured: Value,
) -> list[Value]:
    """`find` gives the lowerings of the branch's nodes. The other branch is never lowered."""
    graph = node.get("then_branch" if condition.scalar("a condition") else "else_branch")
    require(len(graph.output) == len(node.outputs), f"its branch has {len(graph.output)} results")
    values = dict(zip(node.inputs, (condition, *captured)))
    builder = condition.builder
    for name, tensor in initializers(graph).items():
        values[name] = Value(builder, builder.constant(to_array(tensor, builder.limits)))

    def value(name: str) -> Value:
        require(name in values, f"no input, constant or earlier node gives {name!r}")
        return values[name]

    for inner in in_order([OnnxNode.of(proto, node.opset) for proto in graph.node]):
        lowering = find(inner)
        if lowering is None:
            raise UnsupportedError(f"(its branch needs {inner.kind})")
        require_valid(inner)
        try:
            results = lowering(inner, *(value(name) if name else None for name in inner.inputs))
        except UnsupportedError as error:
            raise UnsupportedError(f"(its branch needs {inner.kind} {error})") from None
        values.update(zip(inner.outputs, [results] if isinstance(results, Value) else results))
    return [value(entry.name) for entry in graph.output]
