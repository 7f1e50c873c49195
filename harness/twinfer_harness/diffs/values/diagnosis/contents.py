"""What the wrong elements hold: nothing, other elements' values, or a multiple of their own."""

import itertools
from collections.abc import Iterator

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.diagnosis.failure import Failure
from twinfer_harness.diffs.values.float32 import U

_FEWEST = 4
"""With fewer distinct values than this, a match could be chance."""
_SAMPLE = 64
_SHIFTS = (*range(1, 9), 16, 32, 64)
_MOST_PERMUTED_AXES = 5


def unwritten(failure: Failure) -> str:
    values = failure.got[failure.wrong]
    if values.dtype.kind != "f" and values.size < _FEWEST:
        return ""
    stored = values if failure.piece.stored_as is None else values.astype(failure.piece.stored_as)
    contents = stored.view(np.uint8)
    if (contents == 0xFF).all():
        return "all bytes 0xFF, as if never written"
    is_blank = not contents.any() and not failure.got[failure.box].any()
    return "all zeros, as if never written" if is_blank else ""


def shifted(failure: Failure) -> str:
    """The elements that have a source match it, and most wrong elements are among them."""
    got, value, shape = failure.got, failure.estimate.value, failure.got.shape
    probes = np.array(np.unravel_index(_sample(failure), shape or (1,))).T
    for steps in _displacements(failure):
        by = np.array([steps.get(axis, 0) for axis in range(got.ndim)])
        inside = probes[((probes >= by) & (probes - by < shape)).all(axis=1)]
        here, there = tuple(inside.T), tuple((inside - by).T)
        if not _matches(got[here], value[there], failure.bound[there]):
            continue
        kept = tuple(slice(max(d, 0), n + min(d, 0)) for d, n in zip(by, shape))
        source = tuple(slice(max(-d, 0), n - max(d, 0)) for d, n in zip(by, shape))
        explained = got[kept][failure.wrong[kept]]
        if (
            2 * explained.size >= failure.count
            and _matches(got[kept], value[source], failure.bound[source])
            and _is_varied(explained)
        ):
            moves = (f"{step:+d} along {failure.axes[axis]}" for axis, step in steps.items())
            return f"shifted by {' and '.join(moves)}"
    return ""


def transposed(failure: Failure) -> str:
    """The memory holds the exact result with its axes in another order."""
    axes = [axis for axis in failure.axes if failure.got.shape[axis.position] > 1]
    if len(axes) > _MOST_PERMUTED_AXES or not _is_varied(failure.got[failure.wrong]):
        return ""
    got, sample = failure.got.ravel(), _sample(failure)
    for order in itertools.permutations(range(len(axes))):
        value, bound = (
            x.squeeze().transpose(order) for x in (failure.estimate.value, failure.bound)
        )
        if all(_matches(got[at], value.flat[at], bound.flat[at]) for at in (sample, slice(None))):
            return f"transposed: stored in the order {', '.join(str(axes[i]) for i in order)}"
    return ""


def scaled_or_offset(failure: Failure) -> str:
    """One factor or one term fits every element of the box around the wrong ones."""
    got, value, bound = (
        np.asarray(x[failure.box], np.float64).ravel()
        for x in (failure.got, failure.estimate.value, failure.bound)
    )
    if not (np.isfinite(got + value + bound).all() and _is_varied(got)):
        return ""
    rounding = 2 * U * np.abs(got) if failure.got.dtype.kind == "f" else 0
    offset = _common(got - value, bound + rounding)
    gain = max(1.0, float(np.abs(got).sum() / (np.abs(value).sum() or 1)))
    slack, zero = gain * bound + rounding, value == 0
    scale = None
    if not zero.all() and (np.abs(got) <= slack)[zero].all():
        scale = _common((got / value)[~zero], (slack / np.abs(value))[~zero])
    if offset is not None and scale is None:
        return f"a constant offset of {offset:+.9g}"
    return f"a constant scale of {scale:.9g}" if offset is None and scale not in (None, 1) else ""


def _common(centres: Array, radii: Array) -> float | None:
    """The number with the fewest digits that lies in all the intervals."""
    low, high = float((centres - radii).max()), float((centres + radii).min())
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((number for number in rounded if low <= number <= high), None)


def _displacements(failure: Failure) -> Iterator[dict[int, int]]:
    """Along one axis, then along all spatial axes at once, as wrong padding gives."""
    spatial = [axis.position for axis in failure.axes if axis.is_spatial]
    groups = [[axis] for axis in range(failure.got.ndim)]
    if len(spatial) > 1:
        groups.append(spatial)
    for size, group, sign in itertools.product(_SHIFTS, groups, (1, -1)):
        if all(2 * size <= failure.got.shape[axis] for axis in group):
            yield dict.fromkeys(group, sign * size)


def _sample(failure: Failure) -> Array:
    """The flat positions of a few wrong elements, on which most guesses fail cheaply."""
    return np.flatnonzero(failure.wrong)[:: max(failure.count // _SAMPLE, 1)]


def _matches(got: Array, value: Array, bound: Array) -> bool:
    if got.dtype.kind != "f" and not bound.any():
        return np.array_equal(got, value)
    close = np.abs(np.subtract(got, value, dtype=np.float64)) <= bound
    return bool(((close & np.isfinite(bound)) | (got == value)).all())


def _is_varied(values: Array) -> bool:
    return len(np.unique(values)) >= _FEWEST
