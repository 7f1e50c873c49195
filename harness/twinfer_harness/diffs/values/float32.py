"""The limits of float32, as seen from float64."""

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.results.arithmetic import SINGLE

U, TINY, OVERFLOW = SINGLE.unit, SINGLE.smallest, SINGLE.overflow
SMALL = 2.0**-100
"""Above this magnitude, an error of `TINY` is less than a rounding."""

_EXPONENT_BITS = np.uint64(0x7FF << 52)


def ulp(magnitude: Array, tiny: float) -> Array:
    """The spacing of float32 at each magnitude, constant below `tiny`. Zero has none."""
    spacing = np.asarray(np.maximum(magnitude, tiny, dtype=np.float64))
    bits = spacing.view(np.uint64)
    bits &= _EXPONENT_BITS
    spacing *= 2 * U
    spacing *= magnitude != 0
    return spacing


def largest(magnitudes: Array) -> float:
    """The maximum: NaN if any element is, and 0 if there is none."""
    return float(np.max(magnitudes, initial=0))


def peak(x: Array) -> float:
    """The largest finite magnitude, and 0 if there is none."""
    if x.dtype.kind not in "fiub":
        return 0.0
    finite = finite_part(x)
    return max(float(finite.max(initial=0)), -float(finite.min(initial=0)))


def finite_part(x: Array) -> Array:
    """`x` with 0 for each NaN and infinity. If it has none, `x` itself."""
    finite = np.isfinite(x)
    return x if finite.all() else np.where(finite, x, 0)
