"""Host memory that a device may work in."""

import numpy as np

from twinfer.errors import DeviceError
from twinfer.graph.types import Array

_PAGE = 4096


def aligned_bytes(size: int) -> Array:
    """Zeros that start on a page."""
    try:
        raw = np.zeros(size + _PAGE, np.uint8)
    except MemoryError:
        raise DeviceError(f"out of memory for a buffer of {size} bytes") from None
    start = -raw.ctypes.data % _PAGE
    return raw[start : start + size]
