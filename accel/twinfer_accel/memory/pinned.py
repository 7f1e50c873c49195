"""Host memory that a discrete GPU copies to and from at full speed."""

from typing import Any

import pyopencl as cl

from twinfer.graph.types import Array
from twinfer_accel.devices.device import Device


def pinned_array(device: Device, like: Array) -> Array | None:
    """An array of the shape and type of `like`, or None if no more memory can be pinned."""
    access: Any = cl.map_flags.READ | cl.map_flags.WRITE
    try:
        buffer = cl.Buffer(device.context, cl.mem_flags.ALLOC_HOST_PTR, like.nbytes)
        mapping: Any
        mapping, _ = cl.enqueue_map_buffer(
            device.queue, buffer, access, 0, (like.size,), like.dtype
        )
    except cl.Error:
        return None
    pinned: Array = mapping.reshape(like.shape)
    return pinned
