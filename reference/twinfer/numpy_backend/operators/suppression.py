"""The choice among overlapping boxes."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array


def suppress(op: ops.Suppress, scores: Array, corners: Array) -> Array:
    picks = np.full((*scores.shape[:2], op.count), -1, np.int64)
    for image, kind in np.ndindex(scores.shape[:2]):
        row, boxes = scores[image, kind], corners[image]
        (left,) = np.nonzero(row > -np.inf)
        for turn in range(op.count):
            if not left.size:
                break
            best = picks[image, kind, turn] = left[row[left].argmax()]
            overlaps = _overlap(boxes[best], boxes[left]).astype(np.float32)
            left = left[(left != best) & ~(overlaps > np.float32(op.threshold))]
    return picks


def _overlap(box: Array, others: Array) -> Array:
    """Intersection over union. It is NaN for two empty boxes."""
    shared = _area(np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:]))
    union = _area(box[:2], box[2:]) + _area(others[:, :2], others[:, 2:]) - shared
    return np.asarray(shared / union)


def _area(least: Array, greatest: Array) -> Array:
    return np.asarray(np.maximum(greatest - least, 0).prod(axis=-1))
