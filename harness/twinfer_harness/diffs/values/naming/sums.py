"""The marks of another way to sum: in half precision, or by Winograd's method."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.diagnosis.axes import axes_of
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.naming.fingerprints import Fingerprint
from twinfer_harness.diffs.values.sampling.spread import WHOLE
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import Arithmetic

SIZES = (0.05, 2.0)
"""The range of honest errors, over the samples'. A runtime that fuses and blocks rounds less."""
_EVEN = 0.7
"""Scaled to the samples' size, honest errors stay below this share of the limits."""
_MOST_CHANCE = 0.1
"""Errors that are more alike than this by chance have too few degrees of freedom to show a form."""
_TILE = 4
_LEAST_SCORE = 3.5
"""In standard errors. Chance gives more once in 4,000 times."""


def has_marks_of_sums(trial: Trial, known: Mapping[str, Array], declared: Arithmetic) -> bool:
    """After a second product, a fault may look like plain noise too."""
    if trial.piece.float_sums <= 1 and _is_like_the_samples(trial) and _is_plain_noise(trial):
        return True
    if trial.arithmetic.winograd != declared.winograd:
        return _has_tiles(trial)
    return trial.got.dtype.kind not in "iub" and Fingerprint([trial], known).has_half_sums()


def _has_tiles(trial: Trial) -> bool:
    """Winograd's transforms magnify errors more at the corners of a tile than at its centre."""
    axes = [x.position for x in axes_of(trial.piece.network, trial.piece.target) if x.is_spatial]
    if len(axes) != 2:
        return False
    squares = np.moveaxis(
        finite_part(np.square(trial.error / trial.spread.deviation)), axes, (0, 1)
    )
    rows, columns = (extent // _TILE for extent in squares.shape[:2])
    pixels = squares.sum(tuple(range(2, squares.ndim)))[: rows * _TILE, : columns * _TILE]
    tiles = pixels.reshape(rows, _TILE, columns, _TILE)
    corners, centres = (tiles[:, at, :, at].sum((1, 3)) for at in (np.s_[::3], np.s_[1:3]))
    # A flat input gives equal tiles, which are no more evidence than one.
    signs = np.sign(np.unique(np.float32(corners - centres)))
    return bool(signs.sum() > _LEAST_SCORE * math.sqrt(signs.size))


def _likeness(a: Array, b: Array) -> float:
    """The cosine of the angle between two errors."""
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.vdot(a, b) / lengths) if lengths else 0.0


def _chance(trial: Trial) -> float:
    """The RMS likeness of errors that are unrelated."""
    errors = [error / trial.spread.deviation for error in trial.spread.errors]
    likenesses = [_likeness(a, b) for a, b in itertools.combinations(errors, 2)]
    return math.sqrt(max(float(np.mean(np.square(likenesses))), 1 / trial.got.size))


def _is_like_the_samples(trial: Trial) -> bool:
    """Whether the error is about as large as theirs, and as evenly spread."""
    size = trial.spread.scores(trial.error)[WHOLE]
    if not SIZES[0] < size < SIZES[1]:
        return False
    return bool(trial.spread.excess(trial.error / size).max() < _EVEN)


def _is_plain_noise(trial: Trial) -> bool:
    """Whether the error has no more form than the samples' have."""

    def forms(error: Array) -> list[float]:
        """Its likeness to the signal, and to itself one place on along each axis."""
        scaled = error / trial.spread.deviation
        axes = (axis for axis, extent in enumerate(error.shape) if extent > 1)
        others = [finite_part(trial.exact), *(np.roll(scaled, 1, axis) for axis in axes)]
        return [abs(_likeness(scaled, other)) for other in others]

    chance = _chance(trial)
    most = np.max([forms(error) for error in trial.spread.errors], axis=0)
    return chance < _MOST_CHANCE and bool(np.all(forms(trial.error) < most + 2 * chance))
