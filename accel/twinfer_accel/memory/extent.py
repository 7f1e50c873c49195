"""The bytes of a buffer that one map covers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twinfer.graph.types import Array
from twinfer.tensors.info import TensorInfo


@dataclass(frozen=True, eq=False)
class Extent:
    """The tensor that lies from `start` to `stop`, or only the sub-tensor `info` of it."""

    start: int
    stop: int
    info: TensorInfo | None = None
    root: object = None
    """Tells the tensor from others in the same bytes. Extents of one root never overlap."""

    def of(self, data: Array, first: int = 0) -> Array:
        """The view of these bytes in `data`, which begins at byte `first` of the buffer."""
        whole, info = data[self.start - first : self.stop - first], self.info
        if info is None:
            return whole
        return info.elements(whole)[..., np.newaxis].view(np.uint8)

    def apart_from(self, others: Iterable["Extent"]) -> Array | Literal[True]:
        """Which of these bytes lie in none of `others`, as NumPy's `where` takes it."""
        near = [
            other
            for other in others
            if other.root is not self.root and other.start < self.stop and self.start < other.stop
        ]
        if not near:
            return True
        first = min(extent.start for extent in (self, *near))
        is_apart = np.ones(max(extent.stop for extent in (self, *near)) - first, np.uint8)
        for other in near:
            other.of(is_apart, first)[...] = 0
        return self.of(is_apart, first).view(np.bool_)
