"""Non-maximum suppression, which is exact up to the first pick that rounding could change."""

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import exact
from twinfer_harness.diffs.values.bounds import cases
from twinfer_harness.diffs.values.estimate import Context, Estimate
from twinfer_harness.diffs.values.float32 import U

_ROUNDINGS = 32
"""Of an overlap, in u: 3 in the intersection, 15 in the union, whose three terms are each at most
its size, 5 in the division, and the reference's own."""
_ORDINARY = 2.0**-60, 2.0**60
"""Between these lengths, no area underflows or overflows."""


def suppress(op: ops.Suppress, context: Context, scores: Estimate, corners: Estimate) -> Estimate:
    scores, corners = scores.as_operand(context), corners.as_operand(context)
    (picks,) = exact(op, [scores.value, corners.value])
    errors = np.broadcast_to(scores.bound, scores.value.shape)
    slack = np.broadcast_to(corners.bound, corners.value.shape).max(axis=2)
    boxes, lost = corners.value.astype(np.float64), np.zeros(picks.shape, bool)
    for at in np.ndindex(picks.shape[:2]):
        sure = _sure_picks(op, picks[at], scores.value[at], errors[at], boxes[at[0]], slack[at[0]])
        lost[at][sure:] = True
    return cases.certain(picks).unbounded(lost)


def _sure_picks(
    op: ops.Suppress, picks: Array, scores: Array, errors: Array, boxes: Array, slack: Array
) -> int:
    """How many of a class's picks no rounding can change. `slack` bounds each box's corners."""
    if not np.isfinite(errors).all():
        return 0
    threshold = float(np.float32(op.threshold))
    (left,) = np.nonzero(scores > -np.inf)
    unsure = np.zeros(len(scores), bool)
    for turn, best in enumerate(picks):
        if best < 0:
            return turn if left.size else len(picks)
        left = left[left != best]
        margin, lead = errors[best] + errors[left], scores[best] - scores[left].astype(np.float64)
        # A box that is left although it scores better was perhaps not ruled out.
        comes_first = (lead < 0) | ((scores[left] == scores[best]) & (left < best))
        if unsure[best] or (comes_first | ((margin > 0) & (lead <= margin))).any():
            return turn
        low, high = _overlap_range(boxes[best], boxes[left], slack[best], slack[left])
        unsure[left] |= high > threshold
        left = left[low <= threshold]
    return len(picks)


def _overlap_range(box: Array, others: Array, slack: Array, slacks: Array) -> tuple[Array, Array]:
    """The least and the most that a device may find for intersection over union."""
    shared = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    sides = np.stack(np.broadcast_arrays(shared, box[2:] - box[:2], others[:, 2:] - others[:, :2]))
    play = 2 * np.maximum(slack, slacks)[:, None]
    least, most = (np.maximum(sides + sign * play, 0).prod(axis=2) for sign in (-1, 1))
    low = least[0] / (most[1] + most[2] - least[0]) * (1 - _ROUNDINGS * U)
    high = most[0] / np.maximum(least[1] + least[2] - most[0], 0) * (1 + _ROUNDINGS * U)
    is_ordinary = ((sides > _ORDINARY[0]) & (sides < _ORDINARY[1])).all(axis=(0, 2))
    is_ordinary &= ~np.isnan(low + high)
    # Boxes that are surely apart have an overlap of 0 or NaN, and neither rules a box out.
    is_apart = (shared + play <= 0).any(axis=1)
    return np.where(is_ordinary, low, 0), np.where(is_apart, 0, np.where(is_ordinary, high, np.inf))
