"""The sliding window of convolution and pooling."""

from dataclasses import dataclass
from typing import TypeAlias

from twinfer.graph.ops.base import require
from twinfer.graph.types import Shape

Pads: TypeAlias = tuple[tuple[int, int], ...]
"""Elements before and after, for each axis."""


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. Strides and dilations default to 1, pads to 0."""

    kernel: Shape
    strides: Shape = ()
    dilations: Shape = ()
    pads: Pads = ()

    def __post_init__(self) -> None:
        rank = len(self.kernel)
        object.__setattr__(self, "strides", self.strides or (1,) * rank)
        object.__setattr__(self, "dilations", self.dilations or (1,) * rank)
        object.__setattr__(self, "pads", self.pads or ((0, 0),) * rank)
        require(
            0 < rank == len(self.strides) == len(self.dilations) == len(self.pads),
            "kernel, strides, dilations and pads differ in rank",
        )
        require(
            min(*self.kernel, *self.strides, *self.dilations) > 0,
            "kernel, strides and dilations must be positive",
        )

    @property
    def spans(self) -> Shape:
        """The extent that the dilated kernel covers."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations))

    def spread(self, extents: Shape) -> Shape:
        """The extents that the window covers at so many positions along each axis."""
        return tuple((n - 1) * s + span for n, s, span in zip(extents, self.strides, self.spans))

    def positions(self, extents: Shape) -> Shape:
        """How many times the window fits along each padded axis."""
        require(len(extents) == len(self.kernel), f"a {len(self.kernel)}-D window does not fit")
        require(min(map(min, self.pads)) >= 0, "pads must not be negative")
        room = [n + sum(pad) - span for n, pad, span in zip(extents, self.pads, self.spans)]
        require(min(room) >= 0, f"window {list(self.spans)} exceeds input {list(extents)}")
        return tuple(spare // stride + 1 for spare, stride in zip(room, self.strides))
