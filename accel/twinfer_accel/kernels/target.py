"""What a schedule needs to know about a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

FULL_PROFILE_ARGUMENT_BYTES = 1024
"""What OpenCL promises for a kernel's arguments. Its embedded profile promises 256."""
_TENSOR_BYTES = 16
"""A tensor is passed as a buffer and an offset."""
_OTHER_ARGUMENT_BYTES = 64
"""Left for a kernel's constants, scratch and workspace."""


@dataclass(frozen=True)
class Target:
    is_cpu: bool
    """Whether this is PoCL's CPU device. Any other gets the portable schedules."""
    lanes: int
    """Floats in a native vector."""
    units: int
    """Cores, or a GPU's multiprocessors."""
    max_group: int
    local_bytes: int
    has_double: bool = False
    has_fma: bool = True
    """Without it, a driver spells `fma` out in integers, which takes minutes to compile."""
    registers: int = 0
    """A CPU core's vector registers."""
    cache_bytes: int = 0
    """A CPU core's second-level cache."""
    features: frozenset[str] = frozenset()
    """Instructions beyond OpenCL C: a CPU's flags, or those that a GPU was seen to run."""
    tuned: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False)
    """Measured schedules, by the shape of the work."""
    argument_bytes: int = FULL_PROFILE_ARGUMENT_BYTES
    is_launched: bool = False
    """Whether a CPU's programs must be left to the driver's threads, even on Linux."""

    @property
    def max_tensors(self) -> int:
        """How many tensors one kernel may read and write."""
        return (self.argument_bytes - _OTHER_ARGUMENT_BYTES) // _TENSOR_BYTES
