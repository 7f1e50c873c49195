"""Standard operators without a lowering of their own, through the bodies that define them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from twinfer.errors import GraphError, UnsupportedError
from twinfer.graph.lengths import is_length
from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape
from twinfer.importers.from_onnx.node import OnnxNode, typed_like, with_attributes
from twinfer.importers.translation import Lowering, as_list, needed_by
from twinfer.importers.value import Value

Finder: TypeAlias = Callable[[OnnxNode], Lowering | None]


def inlined(node: OnnxNode, find: Finder) -> Lowering | None:
    """The lowering of `node` through its body, or None if the standard gives it none.

    `find` gives the lowerings of the body's nodes. Half-precision operands go through the body as
    float32, so that each result is rounded once.
    """
    if not onnx.defs.has(node.kind, node.opset):
        return None
    schema: Any = onnx.defs.get_schema(node.kind, node.opset)
    if not (schema.function_opset_versions or schema.context_dependent_function_opset_versions):
        return None

    def lower(node: OnnxNode, *operands: Value | None) -> list[Value]:
        given, operands = operands, tuple(x and x.widened() for x in operands)
        body = onnx.FunctionProto.FromString(_body(schema, node, operands))
        attributes = {name: a.default_value for name, a in schema.attributes.items()}
        attributes |= {attribute.name: attribute for attribute in node.proto.attribute}
        opset = next(entry.version for entry in body.opset_import if not entry.domain)
        values = dict(zip_longest(body.input, operands))
        nodes = (OnnxNode.of(with_attributes(proto, attributes), opset) for proto in body.node)
        lower_inner_nodes(nodes, values, find, "definition")
        results = _results(node, [values.get(name) for name in body.output])
        models = (typed_like(schema, given, at) for at in range(len(results)))
        return [
            y.cast(x.dtype) if x and x.dtype == np.float16 else y for y, x in zip(results, models)
        ]

    return lower


def lower_inner_nodes(
    nodes: Iterable[OnnxNode], values: dict[str, Value | None], find: Finder, part: str
) -> None:
    """Add the results of `nodes` to `values`. A refusal calls the nodes their owner's `part`."""
    for node in nodes:
        with needed_by(part, node):
            if (lowering := find(node)) is None:
                raise UnsupportedError
            for name in filter(None, node.inputs):
                require(name in values, f"no input, constant or earlier node gives {name!r}")
            results = lowering(node, *(values[name] if name else None for name in node.inputs))
        values.update(zip(node.outputs, as_list(results)))


def _body(schema: Any, node: OnnxNode, operands: Sequence[Value | None]) -> bytes:
    fixed = schema.function_opset_versions
    versions = [*fixed, *schema.context_dependent_function_opset_versions]
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    if version in fixed:
        return bytes(schema.get_function_with_opset_version(version))
    types = [
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), _fixed(x.shape))
        if x
        else onnx.TypeProto()
        for x in operands
    ]
    try:
        content = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise GraphError(str(error)) from None
    if not content:
        raise UnsupportedError("in a form for which the standard gives no definition")
    return bytes(content)


def _fixed(shape: Shape) -> list[int | None]:
    return [None if is_length(extent) else extent for extent in shape]


def _results(node: OnnxNode, computed: Sequence[Value | None]) -> list[Value]:
    """A value for each output. Any stands in for one that is unnamed, which a body skips."""
    stand_in = next(filter(None, computed))
    if any(name and value is None for name, value in zip(node.outputs, computed)):
        raise UnsupportedError("with an output that its definition lacks")
    return [value or stand_in for value in computed]
