"""Bilinear and nearest-neighbour resizing."""

from fractions import Fraction
from typing import Any

import numpy as np
import tflite

from twinfer.graph import ops
from twinfer.graph.ops import Interpolation, Nearest
from twinfer.graph.ops.base import require
from twinfer.importers.from_tflite.node import TfliteNode
from twinfer.importers.recipes import resampling
from twinfer.importers.translation import Lowering
from twinfer.importers.value import Value


def resize_bilinear(node: TfliteNode, x: Value, size: Value) -> Value:
    options = node.options(tflite.ResizeBilinearOptions)
    centre = Fraction(options.HalfPixelCenters(), 2)
    lines = (ops.Sampling(n, step, centre * step - centre) for n, step in steps(options, x, size))
    return resampling.resize(x, ops.Resize((None, *lines, None), Interpolation.LINEAR))


def resize_nearest_neighbor(node: TfliteNode, x: Value, size: Value) -> Value:
    options = node.options(tflite.ResizeNearestNeighborOptions)
    centre, rounds = Fraction(options.HalfPixelCenters(), 2), options.AlignCorners()
    lines = [ops.Sampling(n, step, centre * step) for n, step in steps(options, x, size)]
    indices = {}
    for axis, line in enumerate(lines, 1):
        at = (np.arange(line.size, dtype=np.float32) + float(centre)) * float(line.step)
        nearest = np.floor(at.astype(np.float64) + (0.5 if rounds else 0))
        indices[axis] = nearest.clip(0, x.shape[axis] - 1).astype(np.int64)
    op = ops.Resize((None, *lines, None), nearest=Nearest.HALF_UP if rounds else Nearest.FLOOR)
    return resampling.resize_nearest(x, op, indices)


def steps(options: Any, x: Value, size: Value) -> list[tuple[int, Fraction]]:
    """For height and width, the number of outputs and their spacing in the source."""
    sizes = size.integers("a size")
    require(
        x.rank == 4 and len(sizes) == 2 and min(sizes) > 0,
        f"cannot resize {list(x.shape)} to {list(sizes)}",
    )
    for axis, count in enumerate(sizes, 1):
        resampling.admit_axis(x, axis, count)
    aligned = options.AlignCorners()
    return [
        (n, Fraction(extent - 1, n - 1) if aligned and n > 1 else Fraction(extent, n))
        for extent, n in zip(x.shape[1:3], sizes)
    ]


LOWERINGS: dict[str, Lowering] = {
    "RESIZE_BILINEAR": resize_bilinear,
    "RESIZE_NEAREST_NEIGHBOR": resize_nearest_neighbor,
}
