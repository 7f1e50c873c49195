"""What a schedule needs to know about a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    registers: int = 0
    """A CPU core's vector registers."""
    cache_bytes: int = 0
    """A CPU core's second-level cache."""
    features: frozenset[str] = frozenset()
    """Instructions beyond OpenCL C: a CPU's flags, or those that a GPU was seen to run."""
    tuned: Mapping[str, tuple[int, ...]] = field(default_factory=dict, compare=False)
    """Measured schedules, by the shape of the work."""
