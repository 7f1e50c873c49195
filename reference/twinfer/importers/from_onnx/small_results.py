"""An operator on a small type computes in the type that holds it, and rounds its results once."""

from dataclasses import replace

import onnx

from twinfer.errors import UnsupportedError
from twinfer.importers.from_onnx import movement
from twinfer.importers.from_onnx.node import OnnxNode, subgraphs, type_variable
from twinfer.importers.recipes.small_types import convert
from twinfer.importers.translation import Lowering, as_list
from twinfer.importers.value import Value


def with_small_results(lowering: Lowering) -> Lowering:
    """`lowering`, giving a small type to each result that shares it with an operand."""

    def lower(node: OnnxNode, *operands: Value | None) -> list[Value]:
        results = as_list(lowering(node, *operands))
        small = {at: x.small_type for at, x in enumerate(operands) if x and x.small_type is not None}
        # A subgraph gives each result a type of its own.
        if not small or (subgraphs(node.proto) and not node.proto.domain):
            return results
        if not onnx.defs.has(node.kind, node.opset):
            if any(dtype.name == "bfloat16" for dtype in small.values()):
                raise UnsupportedError("on bfloat16 tensors")
            return results
        schema = onnx.defs.get_schema(node.kind, node.opset)
        types = {type_variable(schema.inputs, at): dtype for at, dtype in small.items()}
        for at, y in enumerate(results):
            dtype = types.get(type_variable(schema.outputs, at))
            if dtype is not None and node.kind in movement.LOWERINGS:
                results[at] = replace(y, small_type=dtype)
            elif dtype is not None:
                results[at] = convert(y, dtype)
        return results

    return lower
