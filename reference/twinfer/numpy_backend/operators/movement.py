"""Data movement."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators.windows import channels_last, in_layout


def reshape(op: ops.Reshape, x: Array) -> Array:
    return x.reshape(op.shape)


def reorder(op: ops.Reorder, x: Array) -> Array:
    return x.transpose(op.sources)


def broadcast(op: ops.Broadcast, x: Array) -> Array:
    return np.broadcast_to(x, op.shape)


def slice_(op: ops.Slice, x: Array) -> Array:
    cuts = (
        slice(start, None, step) if size else slice(0, 0)
        for start, step, size in zip(op.starts, op.steps, op.sizes)
    )
    return x[tuple(cuts)][tuple(map(slice, op.sizes))]


def pad(op: ops.Pad, x: Array) -> Array:
    if x.ndim == 0:
        return x
    if op.mode is ops.PadMode.CONSTANT:
        return np.pad(x, op.pads, constant_values=x.dtype.type(op.value))
    return np.asarray(np.pad(x, op.pads, op.mode.value))


def concat(op: ops.Concat, *parts: Array) -> Array:
    return np.concatenate(parts, op.axis)


def split(op: ops.Split, x: Array) -> list[Array]:
    return np.split(x, np.cumsum(op.sizes)[:-1], op.axis)


def _in_range(indices: Array, extent: int) -> Array:
    indices = indices.astype(np.int64)
    return np.asarray(np.where(indices < 0, indices + extent, indices).clip(0, extent - 1))


def gather(op: ops.Gather, x: Array, indices: Array) -> Array:
    return x.take(_in_range(indices, x.shape[op.axis]), op.axis)


def gather_elements(op: ops.GatherElements, x: Array, indices: Array) -> Array:
    coords: list[Array] = list(np.indices(indices.shape, sparse=True))
    coords[op.axis] = _in_range(indices, x.shape[op.axis])
    return np.asarray(x[tuple(coords)])


def batch_to_space(op: ops.BatchToSpace, x: Array) -> Array:
    x = channels_last(x, op.layout)
    (rows, columns), ((top, bottom), (left, right)) = op.block, op.crops
    batch, height, width, channels = len(x) // (rows * columns), *x.shape[1:]
    y = x.reshape(rows, columns, batch, height, width, channels).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch, height * rows, width * columns, channels)
    return in_layout(y[:, top : y.shape[1] - bottom, left : y.shape[2] - right], op.layout)


def depth_to_space(op: ops.DepthToSpace, x: Array) -> Array:
    x, block = channels_last(x, op.layout), op.block
    batch, height, width, channels = *x.shape[:3], x.shape[3] // block**2
    y = x.reshape(batch, height, width, block, block, channels).transpose(0, 1, 3, 2, 4, 5)
    return in_layout(y.reshape(batch, height * block, width * block, channels), op.layout)
