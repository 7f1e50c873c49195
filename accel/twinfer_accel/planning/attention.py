"""Keeps each attention in one group. A kind of device says which ones its kernel takes."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor, MemoryType
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer_accel.kernels.target import Target
from twinfer_accel.planning.fusion import OpenCLFusion


class AttentionFusion(OpenCLFusion):
    """The second product is the anchor, and the other members are inlined into it."""

    def __init__(
        self, graph: KernelComponentGraph, mem_map: Mapping[int, MemoryDescriptor], target: Target
    ) -> None:
        self.graph, self.mem_map, self.target = graph, mem_map, target
        found = list(self._attentions())
        self._inner = {member for members in found for member in members[:-1]}
        self._anchors = {members[-1] for members in found}
        super().__init__(graph, mem_map, target)

    @abstractmethod
    def _attentions(self) -> Iterable[list[KernelComponent]]:
        """The members of each, with the anchor last."""

    @abstractmethod
    def _is_plain_view(self, view: KernelComponent, reader: KernelComponent) -> bool:
        """Whether a member can read through a view that is none."""

    def _is_member(self, component: KernelComponent) -> bool:
        return component in self._inner or component in self._anchors

    def _is_virtual(self, tensor: int) -> bool:
        return self.mem_map[tensor].memory_type is MemoryType.VIRTUAL

    def _inline_sources(self, reader: KernelComponent) -> list[KernelComponent]:
        if not self._is_member(reader):
            return super()._inline_sources(reader)
        inlined: list[KernelComponent] = []
        for tensor in dict.fromkeys(reader.sources):
            tree = self._waiting.pop(tensor, [])
            if (
                not tree
                or tree[-1] in self._inner
                or all(self._is_plain_view(x, reader) for x in tree)
            ):
                inlined += tree
            else:
                self._start_group(tree)
        return inlined

    def _may_wait(self, component: KernelComponent) -> bool:
        return component in self._inner or super()._may_wait(component)

    def _join_epilogue(self, tree: list[KernelComponent]) -> bool:
        return tree[-1] not in self._inner and super()._join_epilogue(tree)
