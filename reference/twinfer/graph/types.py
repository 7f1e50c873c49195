"""What the graph knows about a tensor."""

import enum
import math
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from twinfer.errors import GraphError
from twinfer.graph.lengths import as_extent

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

DTYPE_NAMES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
"""What a tensor may hold: booleans, integers of 8 to 64 bits, float16, float32 or float64."""
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
"""No network has this type, but a plan may store a float32 tensor in it."""


class DataLayout(enum.Enum):
    """Where the channel axis lies. The names hold for any number of spatial axes."""

    NCHW = "NCHW"
    NHWC = "NHWC"

    def channel_axis(self, rank: int) -> int:
        return 1 if self is DataLayout.NCHW else rank - 1

    def spatial_axes(self, rank: int) -> range:
        return range(2, rank) if self is DataLayout.NCHW else range(1, rank - 1)

    def unpack(self, axes: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
        """Split a shape or coordinate into batch, channel and spatial parts."""
        if self is DataLayout.NCHW:
            return axes[0], axes[1], axes[2:]
        return axes[0], axes[-1], axes[1:-1]

    def pack(self, batch: Any, channel: Any, spatial: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inverse of `unpack`."""
        if self is DataLayout.NCHW:
            return (batch, channel, *spatial)
        return (batch, *spatial, channel)


@dataclass(frozen=True)
class Quantization:
    """real = scale × (stored − zero point), for the whole tensor or along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self, data: bytes | memoryview) -> Array:
        """The tensor in `data`, which is dense and little-endian. Any byte but 0 is true."""
        if len(data) != self.nbytes:
            raise GraphError(f"{self} has {self.nbytes} bytes, but its data has {len(data)}")
        stored = np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype.newbyteorder("<")
        return np.require(np.frombuffer(data, stored).reshape(self.shape), self.dtype, "A")

    def with_shape(self, shape: Shape) -> "TensorType":
        return TensorType(tuple(map(as_extent, shape)), self.dtype, self.quantization)

    def __str__(self) -> str:
        return f"{_name(self.dtype)}{list(self.shape)}"


@cache
def _name(dtype: DType) -> str:
    """The type's name, cached: NumPy is slow to spell it, and every type check asks for it."""
    return dtype.name
