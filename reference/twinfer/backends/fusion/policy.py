"""The default fusion policy, which is also the reference's."""

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from twinfer.backends.fusion.components import ComponentType, KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor, WorkloadContext

if TYPE_CHECKING:
    from twinfer.backends.fusion.graph import KernelComponentGraph


class FusionPolicy:
    """Answers the questions of one `fuse` call. A backend subclasses it to go further."""

    def __init__(
        self, graph: "KernelComponentGraph", mem_map: Mapping[int, MemoryDescriptor]
    ) -> None:
        self.graph = graph
        self.mem_map = mem_map

    def over(self, context: WorkloadContext) -> Self:
        """A copy with the same decisions, in a context that has the same tensors."""
        policy = copy.copy(self)
        policy.graph = self.graph.over(context)
        return policy

    def walk(self) -> Sequence[KernelComponent]:
        """The order in which components are offered to the newest group."""
        return self.graph.depth_first()

    def winograd_size(self, component: KernelComponent) -> int | None:
        """m, if the backend computes this convolution by Winograd's F(m×m, 3×3)."""
        return None

    def accepts(self, members: Sequence[KernelComponent], joiner: KernelComponent) -> bool:
        """Whether `joiner` may join a group that is not empty."""
        root = members[0]
        allowed = {ComponentType.OUTPUT}
        if root.type is not ComponentType.UNFUSABLE:
            allowed.add(ComponentType.SIMPLE)
        if joiner.type not in allowed or joiner.stage is not root.stage:
            return False
        ours, theirs = (self.graph.context.infos[c.destinations[0]] for c in (root, joiner))
        return (
            len(joiner.destinations) == 1
            and ours.shape == theirs.shape
            and ours.data_layout is theirs.data_layout
        )
