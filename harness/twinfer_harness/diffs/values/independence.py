"""The RMS test's limit, and how many independent errors a tensor offers it."""

import math

import numpy as np

from twinfer.graph.types import Array

RMS_LIMIT = 1.26
_SURPRISE = 20.0
"""An honest tensor exceeds its limit with a probability below e to the minus this."""


def rms_limit(draws: float) -> float:
    """The limit for so many independent errors: 4.08 for one, and `RMS_LIMIT` from 22 on.

    A rounding is uniform within its allowance, so error / √variance is sub-Gaussian with
    variance at most 1/3. This is the chi-square tail bound for the mean of such squares.
    """
    share = _SURPRISE / max(draws, 1)
    return max(RMS_LIMIT, math.sqrt((1 + 2 * math.sqrt(share) + 2 * share) / 3))


def effective_count(values: Array) -> float:
    """How many independent samples `values` is worth, if equal values have equal errors."""
    if not values.size:
        return math.inf
    _, repeats = np.unique(values.astype(np.float32), return_counts=True)
    return float(values.size**2 / np.square(repeats, dtype=np.float64).sum())
