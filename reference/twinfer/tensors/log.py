"""The record of handle calls that the state diff replays."""

from dataclasses import dataclass

from twinfer.tensors.info import Region
from twinfer.tensors.storage import State


@dataclass(frozen=True)
class Call:
    """One call on a tensor, with the states that the backend claimed around it."""

    name: str
    """A row of the state table: `map(False)` is spelled so, and kernel access is `kernel`."""
    tensor: int
    root: int
    region: Region | None
    """Where a sub-tensor lies in its root."""
    label: str
    before: State
    after: State
    error: str | None
    """The class of the error raised."""
    buffer: int | None
    """The buffer behind the tensor after the call, and the driver's map count for it."""
    driver_maps: int | None
