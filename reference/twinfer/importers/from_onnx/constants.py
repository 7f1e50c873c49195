"""Operators whose results are known at load."""

from dataclasses import replace

import numpy as np

from twinfer.errors import UnsupportedError
from twinfer.graph.ops.base import require
from twinfer.graph.small_types import holder
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_array, to_dtype
from twinfer.importers.recipes.indexing import progression
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def constant(builder: FoldingBuilder, node: OnnxNode) -> Value:
    """The value of a Constant, which has no operand to lead it to the builder."""
    require(len(node.attributes) == 1, "it needs exactly one value")
    ((form, content),) = node.attributes.items()
    if form.startswith("value_string"):
        raise UnsupportedError("of type string")
    if form in ("value", "sparse_value"):
        return Value.of(builder, to_array(content, builder.limits))
    dtype = np.float32 if form.startswith("value_float") else np.int64
    return Value.of(builder, np.array(content, dtype))


def shape(node: OnnxNode, x: Value) -> Value:
    return x.constant(x.shape[node.get("start") : node.get("end")], np.int64)


def constant_of_shape(node: OnnxNode, extents: Value) -> Value:
    fill = np.zeros((), np.float32)
    if "value" in node.attributes:
        fill = to_array(node.get("value"), extents.builder.limits)
    require(fill.size == 1, f"the value has {fill.size} elements, not one")
    element = Value.of(extents.builder, fill.reshape(()))
    return replace(element.broadcast(extents.integers("a shape")), small_type=element.small_type)


def eye_like(node: OnnxNode, x: Value) -> Value:
    x.require_rank(2, 2)
    dtype = to_dtype(node.get("dtype")) if node.get("dtype") else x.element_type
    x.builder.admit(x.shape, holder(dtype))
    return x.constant(np.eye(x.shape[0], x.shape[1], node.get("k"), bool), dtype)


LOWERINGS: dict[str, Lowering] = {
    "ConstantOfShape": constant_of_shape,
    "EyeLike": eye_like,
    "Range": lambda node, *bounds: progression(*bounds),
    "Shape": shape,
    "Size": lambda node, x: x.constant(x.size, np.int64),
}
