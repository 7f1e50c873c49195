"""Random operators. They draw at load, so every run and every backend has the same numbers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from twinfer.graph.ops.base import require
from twinfer.graph.small_types import as_held, holder, is_small
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.importers.folding import FoldingBuilder
from twinfer.importers.from_onnx.node import OnnxNode
from twinfer.importers.from_onnx.tensors import to_dtype
from twinfer.importers.value import Value

_Draw = Callable[[OnnxNode, Sequence[int], Shape], Array]


def _fractions(seed: Sequence[int], shape: Shape) -> Array:
    """Uniform between 0 and 1. Each is a hash of its coordinates, so the extents do not matter."""
    bits = np.zeros((1,) * (len(shape) + 1), np.uint64)
    for part in (*np.array(seed, np.uint64), *np.indices(shape, np.uint64, sparse=True)):
        # These are the steps of SplitMix64.
        bits = bits + (part + 1) * np.array([0x9E3779B97F4A7C15], np.uint64)
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        bits ^= bits >> 31
    return np.asarray(((bits >> 12) + 0.5) / 2**52).reshape(shape)


def _normal(node: OnnxNode, seed: Sequence[int], shape: Shape) -> Array:
    first, second = (_fractions([*seed, part], shape) for part in range(2))
    standard = np.sqrt(-2 * np.log(first)) * np.cos(2 * np.pi * second)
    return np.asarray(node.get("mean") + node.get("scale") * standard)


def _uniform(node: OnnxNode, seed: Sequence[int], shape: Shape) -> Array:
    low, high = node.get("low"), node.get("high")
    return np.asarray(low + (high - low) * _fractions(seed, shape))


def _drawn(
    draw: _Draw, builder: FoldingBuilder, node: OnnxNode, like: Value | None = None
) -> Value:
    """The numbers follow from the node's seed and its place. A caller may give them instead."""
    shape = node.get("shape") if like is None else like.shape
    dtype = like.element_type if like and not node.get("dtype") else to_dtype(node.get("dtype"))
    require(holder(dtype).kind == "f", f"it cannot draw {dtype} numbers")
    require(min(shape, default=0) >= 0, "an extent is negative")
    seed = [len(builder.random_tensors), int(np.float32(node.get("seed", 0)).view(np.uint32))]
    builder.random_tensors.append(name := node.outputs[0])
    given = (
        builder.arguments.given(name, TensorType(shape, holder(dtype)))
        if builder.arguments
        else None
    )
    if given is not None:
        return Value.of(builder, given.astype(dtype))

    def numbers(extents: Shape) -> Array:
        builder.admit(extents, np.dtype(np.float64))
        return as_held(draw(node, seed, extents).astype(dtype))

    drawn = builder.corner(tuple(shape), holder(dtype), numbers)
    return Value(builder, drawn, dtype if is_small(dtype) else None)


LOWERINGS: Mapping[str, Callable[..., Value]] = {
    "RandomNormal": partial(_drawn, _normal),
    "RandomNormalLike": partial(_drawn, _normal),
    "RandomUniform": partial(_drawn, _uniform),
    "RandomUniformLike": partial(_drawn, _uniform),
}
"""Each takes the builder before the node."""
