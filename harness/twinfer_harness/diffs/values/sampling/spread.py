"""Sets an error beside the samples' errors: over a tensor, its slices and its elements."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from twinfer.graph.types import Array

MARGIN = 2.5
"""How many times the samples' own score an error may reach."""

WHOLE, SLICE, STEADY, ELEMENT = range(4)
"""The scores: of the tensor, its worst slice, the elements that hardly vary, its worst element."""

_FLOOR = 1 / 4
"""n elements get √n times this share of a typical variance, for what no sample happened to do."""
_STEADY = 1 / 100
"""An element hardly varies if it has less than this share of a typical variance."""
_LINEAR = 1 / 8
"""Errors below this share of an element, and all different, have met no clamp and no long tail."""
_FEWEST_OF_A_KIND = 1 / 1000
"""A smaller share of the elements may be quiet by chance."""
_OWN_ROUNDINGS = 16
"""So many times the variance of its last rounding may be an element's own."""


@dataclass(frozen=True)
class Spread:
    errors: Sequence[Array]
    """Each sample's, with 0 where it is not finite."""
    exact: Array
    least_variance: Array
    """What each element is allowed although the samples agree on it."""
    has_steps: bool = False
    """Errors are rare and large, so a typical one is that of the elements that have one."""
    least_typical: float = 0.0

    @cached_property
    def variance(self) -> Array:
        return np.asarray(self._squares / len(self.errors))

    @cached_property
    def limits(self) -> Array:
        """For each score, what disagrees. Each sample is scored against the others.

        That measures how far chance alone takes a score: hardly above 1 for a large tensor, and
        well above it for two probabilities or for the worst of a million elements. The highest
        sample is passed over, since one rare event would make it any size.
        """
        others = len(self.errors) - 1
        scores = [
            self._scores(squares, np.maximum(self._squares - squares, 0) / others)
            for squares in (np.square(error, dtype=np.float64) for error in self.errors)
        ]
        return np.asarray(MARGIN * np.maximum(np.sort(scores, axis=0)[-2], 1))

    @cached_property
    def deviation(self) -> Array:
        """What an element's error is divided by, for its score."""
        return np.asarray(np.sqrt(self.variance + self.least_variance + self._floor))

    def scores(self, error: Array) -> Array:
        return self._scores(np.square(error, dtype=np.float64), self.variance)

    def excess(self, error: Array) -> Array:
        """Each score over its limit."""
        return np.asarray(self.scores(error) / self.limits)

    def worst_slice(self, error: Array) -> tuple[int, int]:
        """The axis and the index."""
        ratios = self._slices(np.square(error), self.variance + self.least_variance)
        axis = max(ratios, key=lambda axis: ratios[axis].max())
        return axis, int(ratios[axis].argmax())

    @cached_property
    def _squares(self) -> Array:
        return np.asarray(sum(np.square(error, dtype=np.float64) for error in self.errors))

    @cached_property
    def _steps(self) -> Array:
        """The variances that steps may have given, which a large mask's own rounding is not."""
        if not self.has_steps:
            return np.empty(0)
        return np.asarray(self.variance[self.variance > _OWN_ROUNDINGS * self.least_variance])

    @cached_property
    def _typical(self) -> float:
        varying = self.variance[self.variance > 0]
        if not varying.size:
            return self.least_typical
        steps = self._steps
        typical = np.average(steps, weights=steps) if steps.size else np.median(varying)
        return max(float(typical), self.least_typical)

    @cached_property
    def _floor(self) -> Array:
        """Each element's share of a typical variance: that of its own kind, if it is far quieter.

        A detector's scores would otherwise get the allowance of its boxes.
        """
        typical = np.asarray(self._typical)
        if self._steps.size:
            return np.asarray(_FLOOR * typical)
        is_quiet, least = self.variance < _STEADY * typical, _FEWEST_OF_A_KIND * self.variance.size
        is_quiet &= self.variance < np.square(_LINEAR * self.exact)
        for one, other in itertools.pairwise(self.errors):
            is_quiet &= one != other
        while np.count_nonzero(is_quiet) > least:
            median = np.median(self.variance[is_quiet])
            typical = np.where(is_quiet, median, typical)
            is_quiet &= self.variance < _STEADY * median
        return np.asarray(_FLOOR * typical)

    def _scores(self, squares: Array, variance: Array) -> Array:
        steady = variance < _STEADY * self._typical
        variance = variance + self.least_variance
        slices = (ratios.max() for ratios in self._slices(squares, variance).values())
        return np.array(
            [
                self._score(squares, variance, np.sum, squares.size),
                max(slices, default=0.0),
                self._score(squares, variance, partial(np.sum, where=steady), steady.sum()),
                self._score(squares, variance, np.asarray, 1).max(initial=0),
            ]
        )

    def _slices(self, squares: Array, variance: Array) -> dict[int, Array]:
        """By axis, the score of each channel, row or position along it."""
        found = {}
        for axis, extent in enumerate(squares.shape):
            if 1 < extent < squares.size:
                rest = tuple(other for other in range(squares.ndim) if other != axis)
                total = partial(np.sum, axis=rest)
                found[axis] = self._score(squares, variance, total, squares.size // extent)
        return found

    def _score(
        self, squares: Array, variance: Array, total: Callable[[Array], Array], count: int
    ) -> Array:
        """Of each set of `count` elements that `total` adds up."""
        floors = total(self._floor) if self._floor.ndim else count * self._floor
        squares, allowed = total(squares), total(variance) + floors / math.sqrt(max(count, 1))
        return np.asarray(np.sqrt(np.where(squares > 0, squares / allowed, 0)))
