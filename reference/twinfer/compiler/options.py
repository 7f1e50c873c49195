"""What a caller may choose about a compilation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.backends.base import Backend
from twinfer.compiler.passes import PASSES, ROUNDING_PASSES
from twinfer.errors import ArgumentError
from twinfer.graph.types import BFLOAT16, DType

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")
_NARROW_TYPES: dict[str, DType] = {"float16": np.dtype(np.float16), "bfloat16": BFLOAT16}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The precision, and switches for finding out which mechanism a fault lives in."""

    precision: str = "float32"
    """With "float16" or "bfloat16", a float32 model's tensors and weights are stored in that type.

    With "tf32", they stay as they are, but a product may round its factors to 11 bits.
    """
    passes: Collection[str] = tuple(PASSES)
    fusion: bool = True
    sub_tensors: bool = True
    in_place: bool = True
    wait_after_each_step: bool = False
    import_between_backends: bool = False
    winograd: bool = True
    """Whether a backend may use Winograd's convolution, which is faster and rounds more."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            names = ", ".join(PRECISIONS)
            raise ArgumentError(f"the precision is one of {names}, not {self.precision!r}")

    @property
    def narrow_type(self) -> DType | None:
        """The 16-bit type in which float32 tensors are stored, if any."""
        return _NARROW_TYPES.get(self.precision)


def options_for(backends: Sequence[Backend], precision: str = "float32") -> Options:
    """What `load` uses: an exact backend gets no pass that changes rounding."""
    left_out = ROUNDING_PASSES if all(backend.is_exact for backend in backends) else ()
    return Options(precision=precision, passes=[name for name in PASSES if name not in left_out])
