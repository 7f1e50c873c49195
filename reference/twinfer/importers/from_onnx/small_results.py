"""An operator on a small type computes in the type that holds it, and rounds its results once."""

from dataclasses import replace

import onnx

from twinfer.errors import UnsupportedError
from twinfer.importers.from_onnx import movement
from twinfer.importers.from_onnx.node import OnnxNode, typed_like
from twinfer.importers.recipes.small_types import convert
from twinfer.importers.translation import Lowering, as_list
from twinfer.importers.value import Value


def with_small_results(lowering: Lowering) -> Lowering:
    """`lowering`, giving a small type to each result that shares it with an operand."""

    def lower(node: OnnxNode, *operands: Value | None) -> list[Value]:
        results = as_list(lowering(node, *operands))
        small = [x.small_type.name for x in operands if x and x.small_type is not None]
        if not small:
            return results
        if not onnx.defs.has(node.kind, node.opset):
            if "bfloat16" in small:
                raise UnsupportedError("on bfloat16 tensors")
            return results
        schema = onnx.defs.get_schema(node.kind, node.opset)
        for at, y in enumerate(results):
            x = typed_like(schema, operands, at)
            if x is None or x.small_type is None:
                continue
            if node.kind in movement.LOWERINGS:
                results[at] = replace(y, small_type=x.small_type)
            else:
                results[at] = convert(y, x.small_type)
        return results

    return lower
