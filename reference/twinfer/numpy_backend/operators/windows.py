"""The taps of a sliding window, over channels-last arrays."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from twinfer.graph.ops import Window
from twinfer.graph.types import Array, DataLayout, Shape


def channels_last(x: Array, layout: DataLayout) -> Array:
    return np.moveaxis(x, layout.channel_axis(x.ndim), -1)


def in_layout(y: Array, layout: DataLayout) -> Array:
    return np.moveaxis(y, -1, layout.channel_axis(y.ndim))


def reach(window: Window, tap: Shape, positions: Shape) -> tuple[slice, ...]:
    """Where `tap` lands in the padded array as the window takes each of its `positions`."""
    return (
        slice(None),
        *(
            slice(t * dilation, t * dilation + (count - 1) * stride + 1, stride)
            for t, dilation, stride, count in zip(tap, window.dilations, window.strides, positions)
        ),
    )


def taps(window: Window, x: Array, fill: float = 0) -> Iterator[tuple[Shape, Array]]:
    """Each tap, with the elements of `x` that lie under it at every output position."""
    padded = np.pad(x, ((0, 0), *window.pads, (0, 0)), constant_values=x.dtype.type(fill))
    spatial = tuple(range(1, x.ndim - 1))
    every = sliding_window_view(padded, window.spans, spatial)
    steps = (1, *window.strides, 1, *window.dilations)
    under = every[tuple(slice(None, None, step) for step in steps)]
    by_tap = np.moveaxis(under, range(x.ndim, under.ndim), range(len(spatial)))
    for tap in itertools.product(*map(range, window.kernel)):
        yield tap, by_tap[tap]
