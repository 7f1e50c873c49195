"""Copies between tensors or windows on one device, which never pass through the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo
from twinfer_accel.devices.driver import driver_errors
from twinfer_accel.memory.queue import Queue
from twinfer_accel.memory.storage import buffer_of


def copy_elements(queue: Queue, source: TensorHandle, target: TensorHandle) -> list[cl.Event]:
    """Returns the copies that are still under way."""
    read, written = (x.get_tensor().kernel_access() for x in (source, target))
    given, wanted = (x.get_tensor().info() for x in (source, target))
    first, second = buffer_of(read), buffer_of(written)
    if not all(given.shape):
        return []
    if queue.device.shares_host_memory:
        first.settle()
        second.settle()
        values = given.elements(first.host[read.offset :])
        np.copyto(wanted.elements(second.host[written.offset :]), values)
        return []
    *outer, (rows, *pitches), (width, _, _) = _axes(given, wanted)
    starts = (
        first.origin + read.offset + given.offset_first_element,
        second.origin + written.offset + wanted.offset_first_element,
    )
    copies = []
    with driver_errors("copying a window"):
        earlier, later = sorted((first, second), key=lambda buffer: buffer.serial)
        with (
            earlier.device_access(queue, writes=earlier is second),
            later.device_access(queue, writes=later is second),
        ):
            for at in _corners(starts, outer):
                rectangle: Any = {"region": (width, rows)}
                for side, offset, pitch in zip(("src", "dst"), at, pitches):
                    rectangle[f"{side}_origin"] = offset % pitch, offset // pitch
                    rectangle[f"{side}_pitches"] = (pitch,)
                ends = second.memory, first.memory
                copies.append(cl.enqueue_copy(queue.flushed(), *ends, **rectangle))
    return copies


def _corners(
    starts: tuple[int, int], outer: Sequence[tuple[int, int, int]]
) -> list[tuple[int, int]]:
    """Where each rectangle starts in both buffers."""
    corners = [starts]
    for extent, read, written in outer:
        corners = [(a + i * read, b + i * written) for a, b in corners for i in range(extent)]
    return corners


def _axes(source: TensorInfo, target: TensorInfo) -> list[tuple[int, int, int]]:
    """Each extent with both strides, where neighbours that step alike are one axis.

    The last counts bytes, and there are at least two.
    """
    axes = [(source.data_type.itemsize, 1, 1)]
    for extent, read, written in reversed([*zip(source.shape, source.strides, target.strides)]):
        inner, inner_read, inner_written = axes[0]
        if (read, written) == (inner * inner_read, inner * inner_written):
            axes[0] = extent * inner, inner_read, inner_written
        elif extent > 1:
            axes.insert(0, (extent, read, written))
    width = axes[-1][0]
    return axes if len(axes) > 1 else [(1, width, width), *axes]
