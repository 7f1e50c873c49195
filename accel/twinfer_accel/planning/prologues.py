"""On a GPU, the norm or the gate before a product of a few rows runs within that product."""

from collections.abc import Hashable, Sequence

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer_accel.kernels.gpu.few_rows.kernel import kind_of
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.planning.gpu_attention import GpuAttentionFusion

_LONGEST_PROLOGUE = 12
_SUMS = (ops.Reduction.SUM, ops.Reduction.MEAN)


class PrologueFusion(GpuAttentionFusion):
    def _few_rows(self, anchor: KernelComponent) -> Hashable:
        """The kind of such a product, unless its group must read its weights from a tensor."""
        kind = kind_of(self.graph, anchor, self.target)
        maker = self.graph.producers.get(anchor.sources[1]) if kind else None
        return None if maker and maker not in self._group_of[anchor.id].members else kind

    def _join_epilogue(self, tree: list[KernelComponent]) -> bool:
        """A gate's two products could not be siblings, if one of them had to read the other."""
        makers = filter(None, map(self.graph.producers.get, tree[-1].sources))
        anchors = {self.anchor(maker) for maker in makers if maker.id in self._group_of}
        lefts = [anchor.sources[0] for anchor in anchors if self._few_rows(anchor)]
        return len(set(lefts)) == len(lefts) and super()._join_epilogue(tree)

    def _prologue(self, family: Sequence[Sequence[KernelComponent]]) -> list[KernelComponent]:
        """Take over a group that serves only to make the left factor of these siblings, if any."""
        if not (family and self._few_rows(anchor := self.anchor(family[0][0]))):
            return []
        x, host = anchor.sources[0], self._group_of[anchor.id]
        members = [member for sibling in family for member in sibling]
        taken = host.members[: host.members.index(anchor)]
        taken = [member for member in taken if not isinstance(member.op, ops.Dequantize)]
        readers = {*taken, *(self.anchor(sibling[0]) for sibling in family)}
        for tensor in x, *(tensor for member in taken for tensor in member.sources):
            maker = self.graph.producers.get(tensor)
            if maker is None or maker in members:
                continue
            group = self._group_of[maker.id]
            found = group.members
            results = [result for member in found for result in member.destinations]
            tensors = {t for c in (*found, *members) for t in (*c.sources, *c.destinations)}
            if (
                self._is_prologue([*found, *taken], anchor)
                and all(map(self._is_virtual, results))
                and all({*self.graph.readers[y]} <= {*found, *readers} for y in results)
                and len(tensors) <= self.target.max_tensors
            ):
                host.members, group.members = [*found, *host.members], []
                self._group_of.update({member.id: host for member in found})
                return found
        return []

    def _is_prologue(self, members: Sequence[KernelComponent], product: KernelComponent) -> bool:
        """Whether they are elementwise, but for one sum along the product's rows."""
        shape = self._shape(product.sources[0])
        others = [member for member in members if not isinstance(member.op, ops.ELEMENTWISE)]
        return (
            len(members) <= _LONGEST_PROLOGUE
            and len(others) <= 1
            and all(member.stage is product.stage for member in members)
            and all(
                isinstance(op := member.op, ops.Reduce)
                and op.reduction in _SUMS
                and op.axes == (len(shape) - 1,)
                and self._shape(member.sources[0]) == shape
                and self.graph.context.types[member.sources[0]].dtype == FLOAT
                for member in others
            )
        )
