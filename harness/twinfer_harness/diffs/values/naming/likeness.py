"""How alike errors are, beyond the form that all errors of a model have."""

import math
from collections.abc import Sequence

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.float32 import finite_part

_RIDGE = 0.01
"""The share of their variance that errors are taken to have where no known one points."""
_FEWEST_LINES = 48
"""It takes so many lines along an axis to measure the spectrum of their errors."""
_LEAST_LEFT = 1e-4
"""No error is taken to leave a smaller share of another unexplained."""


class Evening:
    """Makes an error flat, and its elements about equally large and unrelated, as `samples` show.

    An error from an early layer is smooth. Its few long waves would drown all the others.
    """

    def __init__(self, samples: Sequence[Array], least_variance: Array) -> None:
        variance = np.mean(np.square(samples, dtype=np.float64), 0)
        # After a ReLU most elements may not vary, and one that barely does would drown the rest.
        typical = np.median(variance[variance > 0]) if variance.any() else 0
        self._deviation = np.sqrt(variance + least_variance + _RIDGE * typical)
        self._gains: dict[int, Array] = {}
        evened = finite_part(np.array(samples) / self._deviation)
        for axis in range(-variance.ndim, 0):
            if variance.shape[axis] > 1 and evened.size >= _FEWEST_LINES * evened.shape[axis]:
                others = tuple(other for other in range(-evened.ndim, 0) if other != axis)
                power = np.square(np.abs(np.fft.rfft(evened, axis=axis))).mean(others)
                gain = finite_part(1 / np.sqrt(power / power.mean() + _RIDGE))
                self._gains[axis] = gain.reshape(-1, *(1,) * (-1 - axis))
                evened = self._filtered(evened, axis)

    def __call__(self, error: Array) -> Array:
        evened = finite_part(np.asarray(error / self._deviation))
        for axis in self._gains:
            evened = self._filtered(evened, axis)
        return evened.ravel()

    def _filtered(self, x: Array, axis: int) -> Array:
        return np.fft.irfft(np.fft.rfft(x, axis=axis) * self._gains[axis], x.shape[axis], axis)


def products(errors: Sequence[Array], usual: Sequence[Array]) -> Array:
    """The inner products of `errors`, with the directions of the `usual` ones scaled down.

    Any two errors are alike that are both large along such a direction.
    """
    rows = np.array([*errors, *usual])
    return _whitened(rows @ rows.T, len(errors), rows.shape[1])


def cosine(inner: Array, a: int = 0, b: int = 1) -> float:
    """Of the angle between two errors, from their `products`."""
    lengths = inner[a, a] * inner[b, b]
    return float(inner[a, b] / math.sqrt(lengths)) if lengths > 0 else 0.0


def lead(inner: Array, degrees_of_freedom: float) -> float:
    """In standard errors, how much more like the second of three errors the first is."""
    ours, theirs = cosine(inner, 0, 1), cosine(inner, 0, 2)
    apart = max(2 * (1 - cosine(inner, 1, 2)), _LEAST_LEFT)
    return (ours - theirs) / math.sqrt(apart * _unexplained(ours) / degrees_of_freedom)


def freedom(error: Array, unrelated: Sequence[Array], usual: Sequence[Array] = ()) -> float:
    """The degrees of freedom in which `error` may be like one such as the `unrelated`.

    With d of them, a squared cosine is 1 / d on average. Each is taken beside all the others.
    """
    rows = np.array([error, *unrelated, *usual])
    plain, squares = rows @ rows.T, []
    for each in range(1, len(unrelated) + 1):
        order = [0, each, *(other for other in range(1, len(rows)) if other != each)]
        squares.append(cosine(_whitened(plain[np.ix_(order, order)], 2, error.size)) ** 2)
    return 1 / max(float(np.mean(squares)), 1 / error.size)


def bits_against_chance(
    error: Array, mark: Array, decoys: Sequence[Array], usual: Sequence[Array]
) -> float:
    """How rarely one more decoy would be as like `error` as `mark` is.

    With d degrees of freedom, chance leaves a share s of an error unexplained once in
    s^((1 − d) / 2). The decoys give d only roughly, which is allowed for as in Student's test.
    """
    left = _unexplained(cosine(products([error, mark], [*decoys, *usual])))
    squared_score = (1 - freedom(error, decoys, usual)) * math.log(left)
    return len(decoys) / 2 * math.log2(1 + max(squared_score, 0) / len(decoys))


def _unexplained(likeness: float) -> float:
    """The share of an error's variance that is left by another, at this cosine."""
    return max(1 - max(likeness, 0) ** 2, _LEAST_LEFT)


def _whitened(plain: Array, count: int, size: int) -> Array:
    """The products of the first `count` errors, over the covariance of the others."""
    own, across, usual = plain[:count, :count], plain[count:, :count], plain[count:, count:]
    ridge = _RIDGE * np.trace(usual) / size or 1
    return np.asarray(own - across.T @ np.linalg.solve(usual + ridge * np.eye(len(usual)), across))
