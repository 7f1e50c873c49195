"""The mark of Winograd's method, whose transforms magnify errors most at a tile's corners."""

import math

import numpy as np

from twinfer_harness.diffs.values.diagnosis.axes import axes_of
from twinfer_harness.diffs.values.float32 import finite_part
from twinfer_harness.diffs.values.sampling.verdict import Trial

_TILE = 4
_LEAST_SCORE = 3.5
"""In standard errors. Chance gives more once in 4,000 times."""


def has_tiles(trial: Trial) -> bool:
    """Whether clearly most tiles of an image have larger errors at the corners than the centre."""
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
