"""The choice among overlapping boxes."""

from dataclasses import dataclass

import numpy as np

from twinfer.graph.ops.base import Op, require
from twinfer.graph.types import TensorType


@dataclass(frozen=True)
class Suppress(Op):
    """Non-maximum suppression of scores [batch, classes, boxes] and corners [batch, boxes, 4].

    Each class picks its best box `count` times, the earlier of equals, and gives its int64 index,
    or −1 once none is left. A pick rules out the boxes whose intersection with it, over their
    union, is above `threshold`. A score of NaN or −∞ is never picked.

    The corners are the least coordinates on both axes, then the greatest. All is float32.
    """

    count: int
    threshold: float
    arity = (2, 2)
    axis = 2

    def _infer(self, scores: TensorType, corners: TensorType) -> TensorType:
        require(scores.dtype == corners.dtype == np.float32, f"cannot take {scores} and {corners}")
        fits = scores.rank == 3 and corners.shape == (scores.shape[0], scores.shape[2], 4)
        require(fits, f"the boxes {corners} do not fit the scores {scores}")
        require(0 <= self.count <= scores.shape[2], f"cannot pick {self.count} from {scores}")
        require(self.threshold >= 0, f"the threshold is {self.threshold}")
        return TensorType((*scores.shape[:2], self.count), np.dtype(np.int64))
