"""What the value diff says about one tensor."""

from dataclasses import dataclass, field

from twinfer.graph.types import Array
from twinfer_harness.verdict import Verdict

HALF_STORAGE = "half storage"
HALF_WEIGHTS = "half weights"


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    """In the model's layout."""
    got: float
    expected: float
    bound: float


@dataclass(frozen=True)
class Sampled:
    """How a tensor stands against samples of honest rounding. Sizes are RMS over RMS(signal)."""

    samples: int
    drift: float
    """The size of its error."""
    expected: float
    """The size of the samples' errors."""
    smallest_fault: float
    """The size from which an error that is spread over the tensor does not agree."""


@dataclass(frozen=True)
class Judgement:
    tensor: str
    nodes: tuple[str, ...]
    """The model's nodes that were evaluated, in order. A mere copy has none."""
    verdict: Verdict
    reason: str = ""
    """One plain line, empty when the tensor agrees."""
    elements: int = 0
    failures: int = 0
    """The elements outside their bounds. A tensor that fails only the RMS test has none."""
    worst: Element | None = None
    """The element with the largest error for its bound, or None if no element has an error."""
    worst_ratio: float = 0.0
    """Its |error| / bound: infinite where no error is allowed, or for a wrong NaN or infinity."""
    rms_ratio: float = 0.0
    """RMS(error / √variance) over the elements that have a variance."""
    arithmetic: tuple[str, ...] = ()
    """What the step declared for this piece: `HALF_STORAGE`, `HALF_WEIGHTS` or a Winograd size."""
    peak: float = 0.0
    """The largest finite magnitude in the device's tensor."""
    pattern: str = ""
    """Where a tensor that disagrees is wrong, and how, in plain words. Empty if nothing fits."""
    heat: Array | None = field(default=None, compare=False, repr=False)
    """If it disagrees, the largest |error| / bound under each of at most 64 × 64 cells."""
    heat_axes: tuple[str, str] = ("", "")
    """What runs down `heat`, and what runs across. Empty for an extent of 1."""
    sampled: Sampled | None = None
    """Present if samples gave the verdict. The bounds above are then what the samples allow."""
