"""What `fuse` returns: groups in execution order."""

from collections.abc import Mapping
from dataclasses import dataclass

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor, WorkloadContext
from twinfer.backends.fusion.policy import FusionPolicy


class KernelComponentGroup:
    """The components of one kernel, in a topological order."""

    def __init__(self, policy: FusionPolicy) -> None:
        self.policy = policy
        self.context = policy.graph.context
        self.components: list[KernelComponent] = []
        self.outputs: tuple[int, ...] = ()
        """The tensors that the kernel stores. `fuse` sets them."""

    def add_component(self, component: KernelComponent) -> bool:
        """Returns whether `component` joined. The first always does."""
        if self.components and not self.policy.accepts(self.components, component):
            return False
        self.components.append(component)
        return True

    def under(self, policy: FusionPolicy) -> "KernelComponentGroup":
        """The same group, with a copy of its policy and that copy's context."""
        group = KernelComponentGroup(policy)
        group.components, group.outputs = self.components, self.outputs
        return group

    @property
    def inputs(self) -> tuple[int, ...]:
        """The tensors that come from outside the group, in order of first use."""
        inside = {tensor for component in self.components for tensor in component.destinations}
        read = (tensor for component in self.components for tensor in component.sources)
        return tuple(dict.fromkeys(tensor for tensor in read if tensor not in inside))


@dataclass(frozen=True)
class KernelComponentStream:
    context: WorkloadContext
    groups: list[KernelComponentGroup]
    mem_map: Mapping[int, MemoryDescriptor]
    """The map given to `fuse`, with the virtual tensors that need storage made auxiliary."""

    def write_workload_code(self) -> list[str]:
        """The source of each group's kernel."""
        return [self.context.backend.write_code(group) for group in self.groups]
