"""Random operators. They draw at load, so every run and every backend has the same numbers."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from twinfer.graph.ops.base import require
from twinfer.graph.small_types import holder
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_dtype
from twinfer.importers.value import Value

_Draw = Callable[[OnnxNode, np.random.Generator, Shape], Array]


def _normal(node: OnnxNode, generator: np.random.Generator, shape: Shape) -> Array:
    return np.asarray(node.get("mean") + node.get("scale") * generator.standard_normal(shape))


def _uniform(node: OnnxNode, generator: np.random.Generator, shape: Shape) -> Array:
    low, high = node.get("low"), node.get("high")
    return np.asarray(low + (high - low) * generator.random(shape))


def _drawn(
    draw: _Draw, builder: FoldingBuilder, node: OnnxNode, like: Value | None = None
) -> Value:
    """The numbers follow from the node's seed and its place. A caller may give them instead."""
    shape = node.get("shape") if like is None else like.shape
    dtype = like.element_type if like and not node.get("dtype") else to_dtype(node.get("dtype"))
    require(holder(dtype).kind == "f", f"it cannot draw {dtype} numbers")
    require(min(shape, default=0) >= 0, "an extent is negative")
    builder.admit(shape, np.dtype(np.float64))
    seed = [len(builder.random_tensors), int(np.float32(node.get("seed", 0)).view(np.uint32))]
    builder.random_tensors.append(name := node.outputs[0])
    given = (
        builder.arguments.given(name, TensorType(shape, holder(dtype)))
        if builder.arguments
        else None
    )
    numbers = draw(node, np.random.default_rng(seed), shape) if given is None else given
    return Value.of(builder, numbers.astype(dtype))


LOWERINGS: Mapping[str, Callable[..., Value]] = {
    "RandomNormal": partial(_drawn, _normal),
    "RandomNormalLike": partial(_drawn, _normal),
    "RandomUniform": partial(_drawn, _uniform),
    "RandomUniformLike": partial(_drawn, _uniform),
}
"""Each takes the builder before the node."""
