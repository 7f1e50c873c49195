"""On tensor cores, attention's two products and the softmax between them share a kernel."""

import math
from collections.abc import Iterator

from twinfer.backends.fusion.components import KernelComponent
from twinfer.graph import ops
from twinfer_accel.kernels.addressing import ADDRESS_MAPS
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.attention.blocks import Sizes, ranked_blocks
from twinfer_accel.kernels.index import Index, Variable, flatten
from twinfer_accel.kernels.scalars import FLOAT
from twinfer_accel.planning.masked_attention import MaskedAttentionFusion

_LONGEST_CHAIN = 8
"""Of operators between the first product and the softmax, or of views of the keys."""


class GpuAttentionFusion(MaskedAttentionFusion):
    """All from the views of the keys to the softmax is inlined into the second product."""

    def _attentions(self) -> Iterator[list[KernelComponent]]:
        """The kernel for one query comes first, then tensor cores, then that for many scores."""
        masked = list(super()._attentions())
        single = [x for x in masked if self._shape(x[-1].destinations[0])[-2] == 1]
        taken = {member for members in single for member in members}
        softmaxes = (c for c in self.graph.components.values() if isinstance(c.op, ops.Softmax))
        others = [x for x in map(self._around, softmaxes) if x and taken.isdisjoint(x)]
        self._on_tensor_cores = {member for members in others for member in members}
        return iter([*filter(self._on_tensor_cores.isdisjoint, masked), *others])

    def is_on_tensor_cores(self, member: KernelComponent) -> bool:
        return member in self._on_tensor_cores

    def _around(self, softmax: KernelComponent) -> list[KernelComponent]:
        """The members of the attention that has this softmax, if it suits the kernel."""
        assert isinstance(softmax.op, ops.Softmax)
        context, (probabilities,) = self.graph.context, softmax.destinations
        shape = self._shape(probabilities)
        before, after = self._scoring(softmax), self._weighing(softmax)
        if not (before and after) or softmax.op.axis != len(shape) - 1:
            return []
        first, second = before[0], after[-1]
        (queries, keys), values, result = first.sources, second.sources[1], second.destinations[0]
        members = [*self._views_of(keys), *before, softmax, *after]
        batches, columns = math.prod(shape[:-2]), self._shape(result)[-1]
        sizes = Sizes(batches, shape[-2], shape[-1], self._shape(queries)[-1], columns)
        suits = (
            context.types[probabilities].dtype == FLOAT
            and ptx.multiplies(context.precision, self.target.features)
            and all(map(self._is_half, (queries, keys, values, result)))
            and math.prod(self._shape(result)[:-2]) == batches
            and all(member.stage is softmax.stage for member in members)
            and ranked_blocks(sizes, self.target)
        )
        return members if suits else []

    def _is_half(self, tensor: int) -> bool:
        """Whether it will be stored as half. A part of a split or concat gets the whole's type."""
        maker, readers = self.graph.producers.get(tensor), self.graph.readers[tensor]
        wholes = [c.destinations[0] for c in readers if isinstance(c.op, ops.Concat)]
        if maker and isinstance(maker.op, ops.Split):
            wholes.append(maker.sources[0])
        context = self.graph.context
        return context.names[tensor] in context.halves and all(map(self._is_half, wholes))

    def _is_private(self, tensor: int) -> bool:
        readers = self.graph.readers[tensor]
        is_read_once = len(readers) == 1 and readers[0].sources.count(tensor) == 1
        return is_read_once and self._is_virtual(tensor)

    def _scoring(
        self, reader: KernelComponent, most: int = _LONGEST_CHAIN
    ) -> list[KernelComponent]:
        """A product of two tensors, and the operators that take its result on to `reader`."""
        for tensor in reader.sources if most else ():
            maker = self.graph.producers.get(tensor)
            if not (maker and self._is_private(tensor) and self._keeps_shape(tensor, reader)):
                continue
            if isinstance(maker.op, ops.MatMul):
                # The product that ends one attention cannot also start the next.
                follows_softmax = any(isinstance(x.op, ops.Softmax) for x in self._back(maker))
                return [] if follows_softmax else [maker]
            if isinstance(maker.op, (*ops.ELEMENTWISE, ops.Reshape)) and (
                chain := self._scoring(maker, most - 1)
            ):
                return [*chain, maker]
        return []

    def _back(self, product: KernelComponent) -> Iterator[KernelComponent]:
        """What makes a product's left factor, through any reshapes."""
        maker = self.graph.producers.get(product.sources[0])
        while maker:
            yield maker
            is_view = isinstance(maker.op, ops.Reshape)
            maker = self.graph.producers.get(maker.sources[0]) if is_view else None

    def _weighing(self, maker: KernelComponent) -> list[KernelComponent]:
        """The product whose left factor `maker` makes, after any reshape between them."""
        (tensor,) = maker.destinations
        if not self._is_private(tensor):
            return []
        (reader,) = self.graph.readers[tensor]
        if isinstance(reader.op, ops.MatMul) and reader.sources[0] == tensor:
            return [reader]
        if isinstance(reader.op, ops.Reshape) and self._keeps_shape(tensor, reader):
            rest = self._weighing(reader)
            return [reader, *rest] if rest else []
        return []

    def _keeps_shape(self, tensor: int, reader: KernelComponent) -> bool:
        before, after = self._shape(tensor), self._shape(reader.destinations[0])
        if isinstance(reader.op, ops.Reshape):
            return len(before) > 1 and before[-2:] == after[-2:]
        return before == after

    def _views_of(self, keys: int) -> list[KernelComponent]:
        """The views that lead to the keys from a tensor in which each key is contiguous."""
        views: list[KernelComponent] = []
        axes = [Variable(f"axis{i}", extent) for i, extent in enumerate(self._shape(keys))]
        tensor, coords = keys, tuple(map(Index.of, axes))
        while flatten(coords, self._shape(tensor)).step(axes[-2]) != 1:
            view = self.graph.producers.get(tensor)
            if (
                view is None
                or not isinstance(view.op, ops.Reshape | ops.Reorder)
                or not self._is_private(tensor)
                or len(views) == _LONGEST_CHAIN
            ):
                return []
            shapes = self._shape(view.sources[0]), self._shape(tensor)
            tensor, coords = view.sources[0], ADDRESS_MAPS[type(view.op)](view.op, coords, *shapes)
            views.insert(0, view)
        return views if self._is_half(tensor) else []

    def _is_plain_view(self, view: KernelComponent, reader: KernelComponent) -> bool:
        """For tensor cores, it must keep halves in their rows."""
        if reader not in self._on_tensor_cores:
            return super()._is_plain_view(view, reader)
        return (
            isinstance(view.op, ops.Reshape | ops.Reorder | ops.Slice)
            and self._keeps_rows(view)
            and self._is_half(view.sources[0])
        )

    def _join_epilogue(self, tree: list[KernelComponent]) -> bool:
        """Tensor cores cut their sums short, so attention stores nothing wider than half."""
        joiner = tree[-1]
        if self._on_tensor_cores and not self._is_half(joiner.destinations[0]):
            makers = filter(None, map(self.graph.producers.get, joiner.sources))
            groups = filter(None, (self._group_of.get(maker.id) for maker in makers))
            if any(group.anchor in self._on_tensor_cores for group in groups):
                return False
        return super()._join_epilogue(tree)
