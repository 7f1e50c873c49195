"""On a CPU, attention's two products and all between them are one group."""

import math
from collections.abc import Mapping

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor, MemoryType
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer_accel.kernels.addressing import ADDRESS_MAPS
from twinfer_accel.kernels.cpu import attention
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.kernels.target import Target
from twinfer_accel.planning.fusion import OpenCLFusion

_LONGEST_CHAIN = 10
"""Of operators on either side of the softmax, and of those that lead to the keys or values."""
_SCALINGS = (ops.Elementwise(Function.MUL), ops.Elementwise(Function.DIV))


class CpuAttentionFusion(OpenCLFusion):
    """The second product is the anchor. The views and masks of the keys and values join it too."""

    def __init__(
        self, graph: KernelComponentGraph, mem_map: Mapping[int, MemoryDescriptor], target: Target
    ) -> None:
        self.graph, self.mem_map, self.target = graph, mem_map, target
        self._inner: set[KernelComponent] = set()
        """The members that are inlined into an anchor."""
        self._members: set[KernelComponent] = set()
        for component in graph.components.values():
            members = self._attention_from(component)
            if members and self._members.isdisjoint(members):
                self._inner.update(members[:-1])
                self._members.update(members)
        super().__init__(graph, mem_map, target)

    def _attention_from(self, first: KernelComponent) -> list[KernelComponent]:
        """The members of the attention that starts with this product, with the anchor last."""
        if not isinstance(first.op, ops.MatMul) or not (before := self._chain(first)):
            return []
        softmax, scores = before[-1], self._shape(first.destinations[0])
        if softmax.op != ops.Softmax(len(self._shape(softmax.sources[0])) - 1):
            return []
        after = self._chain(softmax)
        if not after or not isinstance(after[-1].op, ops.MatMul):
            return []
        second, context = after[-1], self.graph.context
        (queries, keys), values, result = first.sources, second.sources[1], second.destinations[0]
        chain = [first, *before, *after]
        depth, columns = self._shape(queries)[-1], self._shape(result)[-1]
        suits = (
            all(context.types[x].dtype == FLOAT for x in (keys, softmax.sources[0], values))
            and context.constants.keys().isdisjoint((keys, values))
            and self.graph.producers.get(values) not in chain
            and math.prod(self._shape(result)[:-1]) == math.prod(scores[:-1]) > 0
            and all(member.stage is first.stage for member in chain)
            and attention.fits(scores[-1], depth, columns, self.target)
        )
        return [*self._cheap_makers(keys), *self._cheap_makers(values), *chain] if suits else []

    def _chain(self, head: KernelComponent) -> list[KernelComponent]:
        """The elementwise maps of what `head` gives, then their one reader of another kind."""
        maps: dict[KernelComponent, None] = {}
        ends: set[KernelComponent] = set()
        pending = [head.destinations[0]]
        while pending and len(maps) <= _LONGEST_CHAIN:
            tensor = pending.pop()
            if not (self._is_virtual(tensor) and self.graph.readers[tensor]):
                return []
            for reader in self.graph.readers[tensor]:
                if not self._keeps_matrices(tensor, reader):
                    ends.add(reader)
                elif reader not in maps:
                    maps[reader] = None
                    pending += reader.destinations
        return [*maps, *ends] if len(ends) == 1 and not pending else []

    def _keeps_matrices(self, tensor: int, reader: KernelComponent) -> bool:
        before, after = self._shape(tensor), self._shape(reader.destinations[0])
        if isinstance(reader.op, ops.Reshape):
            return before[-2:] == after[-2:]
        return isinstance(reader.op, ops.Elementwise | ops.Cast) and before == after

    def _cheap_makers(self, operand: int) -> list[KernelComponent]:
        """The views, scalings and selections that serve only to make `operand`."""
        makers: list[KernelComponent] = []
        pending, constants = [operand], self.graph.context.constants
        while pending and len(makers) < _LONGEST_CHAIN:
            tensor = pending.pop()
            maker = self.graph.producers.get(tensor)
            if not (maker and self._is_virtual(tensor) and len(self.graph.readers[tensor]) == 1):
                continue
            if maker.op == ops.Elementwise(Function.WHERE):
                pending += dict.fromkeys(maker.sources[1:])
            elif type(maker.op) in ADDRESS_MAPS or (
                maker.op in _SCALINGS and maker.sources[1] in constants
            ):
                pending.append(maker.sources[0])
            else:
                continue
            makers.append(maker)
        return makers

    def _is_virtual(self, tensor: int) -> bool:
        return self.mem_map[tensor].memory_type is MemoryType.VIRTUAL

    def _inline_sources(self, reader: KernelComponent) -> list[KernelComponent]:
        """Beside its own members, attention takes in only addresses."""
        if reader not in self._members:
            return super()._inline_sources(reader)
        inlined: list[KernelComponent] = []
        for tensor in dict.fromkeys(reader.sources):
            tree = self._waiting.pop(tensor, [])
            if not tree or tree[-1] in self._inner or all(type(c.op) in ADDRESS_MAPS for c in tree):
                inlined += tree
            else:
                self._start_group(tree)
        return sorted(inlined, key=lambda component: component.id)

    def _may_wait(self, component: KernelComponent) -> bool:
        return component in self._inner or super()._may_wait(component)

    def _join_epilogue(self, tree: list[KernelComponent]) -> bool:
        return tree[-1] not in self._inner and super()._join_epilogue(tree)
