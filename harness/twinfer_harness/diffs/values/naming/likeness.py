"""How alike flat errors are, beyond the form that all errors of a model have."""

import math
from collections.abc import Sequence

import numpy as np

from twinfer.graph.types import Array

_RIDGE = 0.01
"""The share of their variance that errors are taken to have where no known one points."""
_LEAST_LEFT = 1e-4
"""No error is taken to leave a smaller share of another unexplained."""


def products(errors: Sequence[Array], usual: Sequence[Array]) -> Array:
    """The inner products of `errors`, with the directions of the `usual` ones scaled down.

    Any two errors are alike that are both large along such a direction.
    """
    rows = np.array([*errors, *usual])
    return _whitened(rows @ rows.T, len(errors), rows.shape[1])


def cosine(pair: Array) -> float:
    """Of the angle between the first two errors, from their `products`."""
    lengths = pair[0, 0] * pair[1, 1]
    return float(pair[0, 1] / math.sqrt(lengths)) if lengths > 0 else 0.0


def unexplained(likeness: float) -> float:
    """The share of an error's variance that is left by another, at this cosine."""
    return max(1 - max(likeness, 0) ** 2, _LEAST_LEFT)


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
    left = unexplained(cosine(products([error, mark], [*decoys, *usual])))
    squared_score = (1 - freedom(error, decoys, usual)) * math.log(left)
    return len(decoys) / 2 * math.log2(1 + max(squared_score, 0) / len(decoys))


def _whitened(plain: Array, count: int, size: int) -> Array:
    """The products of the first `count` errors, over the covariance of the others."""
    own, across, usual = plain[:count, :count], plain[count:, :count], plain[count:, count:]
    ridge = _RIDGE * np.trace(usual) / size or 1
    return np.asarray(own - across.T @ np.linalg.solve(usual + ridge * np.eye(len(usual)), across))
