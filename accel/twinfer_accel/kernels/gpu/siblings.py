"""Contractions of one left factor, as one whose columns lie side by side."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from twinfer.graph.types import Array
from twinfer_accel.kernels.contraction import Contraction
from twinfer_accel.kernels.fused import Fused
from twinfer_accel.kernels.gpu.sums import each_piece
from twinfer_accel.kernels.index import Coords, Index, Variable, ceil_div, flatten

_VECTOR = 8
"""The most sums that any schedule finishes at once."""


class Siblings(Contraction):
    """The weights are constant. Each sibling starts on a whole vector."""

    def __init__(self, kernel: Fused, members: Sequence[Contraction]) -> None:
        super().__init__(kernel)
        self._members, first = members, members[0]
        self.batches, self.rows, self.depth, self.taps = 1, first.rows, first.depth, first.taps
        widths = (ceil_div(member.columns, _VECTOR) * _VECTOR for member in members)
        *self._starts, self.columns = itertools.accumulate(widths, initial=0)

    def parts(self) -> list[tuple[Contraction, int]]:
        """Each sibling with its first column."""
        return list(zip(self._members, self._starts))

    @cached_property
    def weights(self) -> Array:
        joined = np.zeros((1, self.terms, self.columns), self.dtype)
        for member, start in self.parts():
            assert member.weights is not None
            joined[..., start : start + member.columns] = member.matrices(member.weights)
        return joined

    def left(self, batch: Index, row: Index, tap: Coords, k: Index) -> tuple[Coords, list[str]]:
        return self._members[0].left(batch, row, tap, k)

    def right(self, batch: Index, tap: Coords, k: Index, column: Index) -> Coords:
        return Index(), flatten((*tap, k), (*self.taps, self.depth)), column

    def matrices(self, weights: Array) -> Array:
        return weights

    def matrix(self, batch: Index) -> Index:
        return Index()

    def finish(self, batch: Index, row: Index, column: Variable, width: int, total: str) -> None:
        for member, start in self.parts():
            for at, narrow, part in each_piece(member, Index.of(column) - start, total):
                member.finish(batch, row, at, narrow, part)
