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
_UNDESCRIBED = "its sparsity does not describe each of its axes"


def densified(values: Array, shape: Shape, sparsity: Any) -> Array:
    """The dense tensor. `values` are the leaves of a tree with one level for each axis.

    An axis that is cut into blocks has two levels: its blocks, and the positions in a block.
    """
    rank = len(shape)
    require(0 < rank <= sparsity.TraversalOrderLength() <= 2 * rank, _UNDESCRIBED)
    require(sparsity.BlockMapLength() <= rank, _UNDESCRIBED)
    order = [sparsity.TraversalOrder(i) for i in range(sparsity.TraversalOrderLength())]
    blocked = [sparsity.BlockMap(i) for i in range(sparsity.BlockMapLength())]
    require(sorted(order) == list(range(rank + len(blocked))), _UNDESCRIBED)
    require(sparsity.DimMetadataLength() == len(order), _UNDESCRIBED)
    require(len({*blocked} & {*range(rank)}) == len(blocked), f"it has no axes {blocked} to block")
    levels = {axis: sparsity.DimMetadata(position) for position, axis in enumerate(order)}
    extents = [*shape, *(levels[inner].DenseSize() for inner in range(rank, len(order)))]
    for inner, axis in enumerate(blocked, rank):
        block = extents[inner]
        require(block > 0 and shape[axis] % block == 0, f"blocks of {block} do not fit it")
        extents[axis] //= block
    compressed = {axis: _compressed(level) for axis, level in levels.items()}
    stored = max([len(values), *(len(pair[0]) for pair in compressed.values() if pair)])
    coords: dict[int, Array] = {}
    count = 1
    for axis, level in levels.items():
        if pair := compressed[axis]:
            parents, indices = _children(*pair, count, extents[axis])
        else:
            fits = 0 < level.DenseSize() == extents[axis] and count * extents[axis] <= stored
            require(fits, f"a dense level of {level.DenseSize()} does not fit it")
            parents, indices = np.divmod(np.arange(count * extents[axis]), extents[axis])
        coords = {outer: coord[parents] for outer, coord in coords.items()} | {axis: indices}
        count = len(indices)
    require(count == len(values), f"it has {len(values)} values for {count} places")
    for inner, axis in enumerate(blocked, rank):
        coords[axis] = coords[axis] * extents[inner] + coords[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coords[axis] for axis in range(rank))] = values
    dense.flags.writeable = False
    return dense


def _compressed(level: Any) -> tuple[Array, Array] | None:
    """The segments and indices of a level that is not dense."""
    if level.Format() == tflite.DimensionType.DENSE:
        return None
    return (
        _integers(level.ArraySegmentsType(), level.ArraySegments()),
        _integers(level.ArrayIndicesType(), level.ArrayIndices()),
    )


def _children(segments: Array, indices: Array, count: int, extent: int) -> tuple[Array, Array]:
    """For each branch below `count` others, which of those it hangs from, and its index."""
    lengths = np.diff(segments)
    require(
        len(segments) == count + 1
        and (segments[0], segments[-1]) == (0, len(indices))
        and ((lengths >= 0) & (lengths <= extent)).all(),
        "its segments do not fit its indices",
    )
    require(((indices >= 0) & (indices < extent)).all(), f"an index leaves {extent} places")
    return np.repeat(np.arange(count), lengths), indices


def _integers(kind: int, table: Any) -> Array:
    require(kind in _INDEX_VECTORS and table is not None, "a compressed level has no indices")
    vector = _INDEX_VECTORS[kind]()
    vector.Init(table.Bytes, table.Pos)
    return np.array(vector.ValuesAsNumpy() if vector.ValuesLength() else (), np.int64)
