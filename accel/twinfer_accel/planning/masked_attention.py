"""Attention's two products and all between them are one group, for each kernel that reads masks.

Those are the CPU's, and a GPU's for one query or for very many scores.
"""

import math
from collections.abc import Iterator, Sequence

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer.graph.ops import Function
from twinfer_accel.kernels.addressing import ADDRESS_MAPS
from twinfer_accel.kernels.cpu import attention
from twinfer_accel.kernels.gpu.attention import long
from twinfer_accel.kernels.gpu.attention.blocks import Sizes
from twinfer_accel.kernels.gpu.attention.one_query import ranked_shares
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.planning.attention import AttentionFusion

_LONGEST_CHAIN = 10
"""Of operators on either side of the softmax, and of those that lead to the keys or values."""
_SCALINGS = (ops.Elementwise(Function.MUL), ops.Elementwise(Function.DIV))
_FORMULAS = (ops.Broadcast, ops.Cast, ops.Elementwise, ops.Reshape)


class MaskedAttentionFusion(AttentionFusion):
    """The views and masks of the keys and values are members too."""

    def _attentions(self) -> Iterator[list[KernelComponent]]:
        taken: set[KernelComponent] = set()
        for component in self.graph.components.values():
            members = self._attention_from(component)
            if members and taken.isdisjoint(members):
                taken.update(members)
                yield members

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
        sizes = Sizes(math.prod(scores[:-2]), scores[-2], scores[-1], depth, columns)
        suits = (
            all(context.types[x].dtype == FLOAT for x in (keys, softmax.sources[0], values))
            and context.constants.keys().isdisjoint((keys, values))
            and self.graph.producers.get(values) not in chain
            and math.prod(self._shape(result)[:-1]) == math.prod(scores[:-1]) > 0
            and all(member.stage is first.stage for member in chain)
            and self._has_kernel(sizes, after)
        )
        if not suits:
            return []
        masks = [maker for x in before for y in x.sources for maker in self._mask_makers(y, chain)]
        return [*self._cheap_makers(keys), *self._cheap_makers(values), *masks, *chain]

    def _has_kernel(self, sizes: Sizes, after_softmax: Sequence[KernelComponent]) -> bool:
        if self.target.is_cpu:
            return attention.fits(sizes.keys, sizes.depth, sizes.columns, self.target)
        if long.suits(sizes, self.target):
            return True
        # A GPU's group has only its share of the keys, and so never knows a probability.
        only_views = all(isinstance(c.op, ops.Reshape) for c in after_softmax[:-1])
        return only_views and bool(ranked_shares(sizes, self.target))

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

    def _mask_makers(self, operand: int, chain: list[KernelComponent]) -> list[KernelComponent]:
        """The formula of a mask of queries by keys that only this attention reads."""
        makers: list[KernelComponent] = []
        pending = [operand]
        while pending and len(makers) < _LONGEST_CHAIN:
            tensor = pending.pop()
            maker = self.graph.producers.get(tensor)
            is_matrix = len(shape := self._shape(tensor)) > 1 and min(shape[-2:]) > 1
            is_own = self._is_virtual(tensor) and len(self.graph.readers[tensor]) == 1
            if not (maker and maker not in chain and is_matrix and is_own):
                continue
            if isinstance(maker.op, _FORMULAS) and maker.stage is chain[0].stage:
                makers.append(maker)
                pending += dict.fromkeys(maker.sources)
        return makers

    def _is_plain_view(self, view: KernelComponent, reader: KernelComponent) -> bool:
        return type(view.op) in ADDRESS_MAPS

    def _inline_sources(self, reader: KernelComponent) -> list[KernelComponent]:
        inlined = super()._inline_sources(reader)
        return sorted(inlined, key=lambda x: x.id) if self._is_member(reader) else inlined
