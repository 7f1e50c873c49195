"""What a caller may choose about a compilation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from twinfer.backends.base import Backend
from twinfer.compiler.passes import PASSES, ROUNDING_PASSES
from twinfer.errors import ArgumentError


@dataclass(frozen=True, kw_only=True)
class Options:
    """The precision, and switches for finding out which mechanism a fault lives in."""

    precision: str = "float32"
    """With "float16", a float32 model's tensors and weights are stored as half."""
    passes: Collection[str] = tuple(PASSES)
    fusion: bool = True
    sub_tensors: bool = True
    in_place: bool = True
    wait_after_each_step: bool = False
    import_between_backends: bool = False
    winograd: bool = True
    """Whether a backend may use Winograd's convolution, which is faster and rounds more."""

    def __post_init__(self) -> None:
        if self.precision not in ("float32", "float16"):
            raise ArgumentError(f"the precision is float32 or float16, not {self.precision!r}")


def options_for(backends: Sequence[Backend], precision: str = "float32") -> Options:
    """What `load` uses: an exact backend gets no pass that changes rounding."""
    left_out = ROUNDING_PASSES if all(backend.is_exact for backend in backends) else ()
    return Options(precision=precision, passes=[name for name in PASSES if name not in left_out])
