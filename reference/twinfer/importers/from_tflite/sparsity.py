"""Expands weights that a TFLite file stores sparsely."""

from typing import Any

import numpy as np
import tflite

from twinfer.graph.ops.base import require
from twinfer.graph.types import Array, Shape

_INDEX_VECTORS = {
    tflite.SparseIndexVector.Int32Vector: tflite.Int32Vector,
    tflite.SparseIndexVector.Uint16Vector: tflite.Uint16Vector,
    tflite.SparseIndexVector.Uint8Vector: tflite.Uint8Vector,
}


def densified(values: Array, shape: Shape, sparsity: Any) -> Array:
    """The values are the leaves of a tree, with a dense or a compressed level for each axis.

    An axis that is cut into blocks has two levels: its blocks, and the positions in a block.
    """
    order = [sparsity.TraversalOrder(i) for i in range(sparsity.TraversalOrderLength())]
    blocked = [sparsity.BlockMap(i) for i in range(sparsity.BlockMapLength())]
    require(
        sorted(order) == list(range(len(shape) + len(blocked)))
        and sparsity.DimMetadataLength() == len(order),
        "a sparse tensor does not describe each of its axes",
    )
    levels = {axis: sparsity.DimMetadata(position) for position, axis in enumerate(order)}
    coords: dict[int, Array] = {}
    count = 1
    for axis, level in levels.items():
        parents, indices = _children(level, count)
        coords = {outer: coord[parents] for outer, coord in coords.items()} | {axis: indices}
        count = len(indices)
    require(count == len(values), f"a sparse tensor has {len(values)} values for {count} places")
    for inner, axis in enumerate(blocked, len(shape)):
        coords[axis] = coords[axis] * levels[inner].DenseSize() + coords[inner]
    dense = np.zeros(shape, values.dtype)
    dense.flat[np.ravel_multi_index([coords[axis] for axis in range(len(shape))], shape)] = values
    return dense


def _children(level: Any, count: int) -> tuple[Array, Array]:
    """For each branch below `count` others, which of those it hangs from, and its index."""
    if level.Format() == tflite.DimensionType.DENSE:
        return np.divmod(np.arange(count * level.DenseSize()), level.DenseSize())
    segments = _integers(level.ArraySegmentsType(), level.ArraySegments())
    indices = _integers(level.ArrayIndicesType(), level.ArrayIndices())
    require(
        len(segments) == count + 1 and segments[0] == 0 and segments[-1] == len(indices),
        "the segments of a sparse tensor do not fit its indices",
    )
    return np.repeat(np.arange(count), np.diff(segments)), indices


def _integers(kind: int, table: Any) -> Array:
    vector = _INDEX_VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.array(vector.ValuesAsNumpy() if vector.ValuesLength() else (), np.int64)
