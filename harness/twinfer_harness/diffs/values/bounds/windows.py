"""The input elements behind chosen outputs of a sliding window."""

import numpy as np

from twinfer.graph.ops import Window
from twinfer.graph.types import Array, DataLayout


def under_window(
    x: Array,
    window: Window,
    layout: DataLayout,
    at: tuple[Array, ...],
    channels: Array,
    transposed: bool = False,
) -> Array:
    """[outputs, channels, taps] for the outputs `at`, each reading its own row of `channels`.

    A tap that falls on no input element reads 0.
    """
    batch, _, positions = layout.unpack(at)
    taps = np.indices(window.kernel).reshape(len(window.kernel), -1)
    if not x.size:
        return np.zeros((*channels.shape, taps.shape[1]))
    inside, sources = np.ones((), bool), []
    for axis, extent in enumerate(layout.unpack(x.shape)[2]):
        position, stride = positions[axis][:, None, None], window.strides[axis]
        offset = taps[axis] * window.dilations[axis] - window.pads[axis][0]
        if transposed:
            source, remainder = np.divmod(position - offset, stride)
            inside = inside & (remainder == 0)
        else:
            source = position * stride + offset
        inside = inside & (source >= 0) & (source < extent)
        sources.append(source.clip(0, extent - 1))
    index = layout.pack(batch[:, None, None], channels[:, :, None], tuple(sources))
    return np.where(inside, x[index], 0)
