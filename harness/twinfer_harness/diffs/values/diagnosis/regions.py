"""Where the wrong elements lie."""

import math
from collections.abc import Iterator

import numpy as np

from twinfer_harness.diffs.values.diagnosis.failure import Failure

_LEAST_FILL = 1 / 8
"""A region is named only if this share of it is wrong. A ReLU hides many errors."""

_Candidate = tuple[int, str]
"""The size of a region that holds every wrong element, and its description."""


def region(failure: Failure) -> str:
    """The smallest region, with an end of one axis preferred to a box of half its size."""
    ends = [(size / 2, size, text) for size, text in _ends(failure)]
    others = [(size, size, text) for size, text in (*_border(failure), *_tile(failure))]
    for _, size, text in sorted([*ends, *others], key=lambda candidate: candidate[0]):
        if failure.count >= _LEAST_FILL * size:
            return text
    return ""


def _ends(failure: Failure) -> Iterator[_Candidate]:
    for axis, span, extent in zip(failure.axes, failure.box, failure.got.shape):
        count = span.stop - span.start
        if 2 * count <= extent and (span.start == 0 or span.stop == extent):
            end = "last" if span.start else "first"
            yield failure.got.size // extent * count, f"only the {end} {axis.counted(count)}"


def _border(failure: Failure) -> Iterator[_Candidate]:
    """An image that is one pixel high is a line, whose border is its two ends."""
    lengths = zip(failure.axes, failure.got.shape)
    extents = {axis.position: extent for axis, extent in lengths if axis.is_spatial and extent > 1}
    if not extents:
        return
    at = np.nonzero(failure.wrong)
    depths = [np.minimum(at[axis], extent - 1 - at[axis]) for axis, extent in extents.items()]
    width = int(np.min(depths, axis=0).max()) + 1
    inside = math.prod(max(extent - 2 * width, 0) / extent for extent in extents.values())
    if inside >= 1 / 4:
        yield round(failure.got.size * (1 - inside)), f"only the border, {width} wide"


def _tile(failure: Failure) -> Iterator[_Candidate]:
    size = failure.wrong[failure.box].size
    if 2 * size > failure.got.size:
        return
    ranges = [
        axis.between(span.start, span.stop - 1)
        for axis, span, extent in zip(failure.axes, failure.box, failure.got.shape)
        if span.stop - span.start < extent
    ]
    if size == 1:
        yield size, "only one element"
    elif failure.count > 2 or failure.count == size:
        yield size, f"only one tile: {', '.join(ranges)}"
