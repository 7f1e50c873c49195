"""A small picture of where a tensor is wrong."""

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.diagnosis.axes import Axis

_SIDE = 64


def heat_map(ratios: Array, axes: tuple[Axis, ...]) -> tuple[Array, tuple[str, str]]:
    """The largest of `ratios` under each cell, and what runs down and across the map."""
    spatial = [axis for axis in axes if axis.is_spatial]
    if len(spatial) == 2 and any(ratios.shape[axis.position] > 1 for axis in spatial):
        plane = ratios.max(tuple(axis.position for axis in axes if not axis.is_spatial))
        down, across = spatial[:1], spatial[1:]
        others = [axis for axis in axes if not axis.is_spatial and ratios.shape[axis.position] > 1]
        if len(others) == 1:
            # A fault in some channels covers the whole image, so it shows better from the side.
            hidden = tuple(axis.position for axis in axes if axis not in (*others, *across))
            side = ratios.max(hidden)
            if (side > 1).mean() < (plane > 1).mean() / 2:
                plane, down = side if others[0].position < across[0].position else side.T, others
    else:
        long = [axis for axis in axes if ratios.shape[axis.position] > 1]
        down, across = long[:-1], long[-1:]
        plane = ratios.reshape(-1, ratios.shape[across[0].position] if across else 1)
    for direction, extent in enumerate(plane.shape):
        cells = min(extent, _SIDE)
        plane = np.maximum.reduceat(plane, np.arange(cells) * extent // cells, direction)
    return plane.astype(np.float32), (" × ".join(map(str, down)), " × ".join(map(str, across)))
