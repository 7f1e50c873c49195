"""On a GPU, convolutions or products of one tensor may share a kernel.

A launch costs more than a small step, and the siblings then fetch their input once. They become
one contraction whose columns lie side by side, each with its own epilogue.
"""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.graph import ops
from twinfer_accel.kernels.gpu.schedule import shares_kernel
from twinfer_accel.kernels.target import Target
from twinfer_accel.planning.prologues import PrologueFusion

_MAX_SIBLINGS = 4


class SiblingFusion(PrologueFusion):
    """A group moves up to its first sibling, if all that it reads is ready by then."""

    def __init__(
        self, graph: KernelComponentGraph, mem_map: Mapping[int, MemoryDescriptor], target: Target
    ) -> None:
        super().__init__(graph, mem_map, target)
        self._families: list[list[list[KernelComponent]]] = []
        self._family_of: dict[int, int] = {}
        hosts: dict[Hashable, int] = {}
        for anchor, run in itertools.groupby(super().walk(), self.anchor):
            members = list(run)
            kind = self._kind(anchor, members)
            host = hosts.get(kind) if kind else None
            if host is None or not self._can_join(members, host):
                host = hosts[kind] = len(self._families)
                self._families.append([])
            self._families[host].append(members)
            self._family_of.update({member.id: host for member in members})
        for host, family in enumerate(self._families):
            while prologue := self._prologue(family):
                self._families[self._family_of[prologue[0].id]].clear()
                self._family_of.update({member.id: host for member in prologue})
                family[0][:0] = prologue

    def walk(self) -> Sequence[KernelComponent]:
        return [member for family in self._families for own in family for member in own]

    def accepts(self, members: Sequence[KernelComponent], joiner: KernelComponent) -> bool:
        return self._family_of[members[0].id] == self._family_of[joiner.id]

    def _kind(self, anchor: KernelComponent, members: Sequence[KernelComponent]) -> Hashable:
        """What siblings have in common, or None for a group that stays alone."""
        op, context = anchor.op, self.graph.context
        if not (isinstance(op, ops.MatMul) or (isinstance(op, ops.Conv) and op.groups == 1)):
            return None
        (x, w, *_), result = anchor.sources, context.infos[anchor.destinations[0]]
        weights = context.constants.get(w)
        tensors = {t for member in members for t in (*member.sources, *member.destinations)}
        if (
            self.graph.producers.get(x) in members
            or len(tensors) > self.target.max_tensors // _MAX_SIBLINGS
        ):
            return None
        if kind := self._few_rows(anchor):
            return kind, x, anchor.stage
        if (
            weights is None
            or weights.dtype.kind != "f"
            or not weights.size
            or (weights.ndim > 2 and isinstance(op, ops.MatMul))
            or not (math.prod(result.shape) and shares_kernel(op, result.shape, self.target))
            or self.winograd_size(anchor)
        ):
            return None
        return op, x, anchor.stage

    def _can_join(self, members: Sequence[KernelComponent], host: int) -> bool:
        makers = (self.graph.producers.get(x) for member in members for x in member.sources)
        return len(self._families[host]) < _MAX_SIBLINGS and all(
            maker is None or maker in members or self._family_of[maker.id] < host
            for maker in makers
        )
