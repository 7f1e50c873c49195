"""The evidence that a diagnosis works from."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.diagnosis.axes import Axis
from twinfer_harness.diffs.values.estimate import Estimate
from twinfer_harness.diffs.values.pieces import Piece


@dataclass(frozen=True)
class Failure:
    piece: Piece
    known: Mapping[str, Array]
    got: Array
    estimate: Estimate
    wrong: Array
    """Where an element is outside its bound."""
    axes: tuple[Axis, ...]
    is_sampled: bool = False
    """The estimate comes from samples, since the piece's bounds say too little."""

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.wrong))

    @cached_property
    def bound(self) -> Array:
        return np.broadcast_to(self.estimate.bound, self.got.shape)

    @cached_property
    def box(self) -> tuple[slice, ...]:
        """The smallest box that holds every wrong element."""
        every = set(range(self.wrong.ndim))
        touched = (np.flatnonzero(self.wrong.any(tuple(every - {axis}))) for axis in sorted(every))
        return tuple(slice(int(at[0]), int(at[-1]) + 1) for at in touched)
