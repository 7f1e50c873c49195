"""The OpenCL twin's fusion policy.

A group has one *anchor*, whose result is the kernel's iteration space. Elementwise operators
and views that follow from the anchor's value form its *epilogue*, and run in the store. A light
operator with one reader is *inlined*: it is evaluated where that reader asks for an element.
Where the device gains by it, a depthwise convolution and its epilogue are *merged* into the group
of the pointwise convolution that alone reads them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from twinfer.backends.fusion.components import KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor, MemoryType
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.graph import ops
from twinfer.graph.types import DataLayout
from twinfer_accel.kernels.anchors import AnchoredPolicy
from twinfer_accel.kernels.cpu import separable, winograd
from twinfer_accel.kernels.gpu import schedule as gpu_schedule
from twinfer_accel.kernels.gpu import winograd as gpu_winograd
from twinfer_accel.kernels.rows import ROW_OPERATORS
from twinfer_accel.kernels.target import Target
from twinfer_accel.kernels.windows import is_pointwise
from twinfer_accel.planning.widening import late_casts

_VIEWS = (ops.Reshape, ops.Reorder)
_READ_ONCE = (*ops.ELEMENTWISE, *_VIEWS, ops.Slice, ops.Pad, ops.Reduce)
"""Readers that ask for each element about once, so that inlining into them repeats no work."""
_NO_EPILOGUE = (ops.Concat, ops.Recur, ops.Split)
_NOT_INLINED = (ops.Filter, ops.MatMul, *_NO_EPILOGUE, *ROW_OPERATORS)

_MAX_INLINED = 10


@dataclass
class _Group:
    position: tuple[int, ...]
    """Groups run in the order of these."""
    anchor: KernelComponent
    members: list[KernelComponent]
    frames: dict[int, int] = field(default_factory=dict)
    """For the anchor's result and the epilogue's: equal frames have equal coordinates."""


class OpenCLFusion(AnchoredPolicy):
    """Partitions the whole graph first, and then walks it group by group."""

    def __init__(
        self, graph: KernelComponentGraph, mem_map: Mapping[int, MemoryDescriptor], target: Target
    ) -> None:
        super().__init__(graph, mem_map)
        self.target = target
        self._groups: list[_Group] = []
        self._group_of: dict[int, _Group] = {}
        self._waiting: dict[int, list[KernelComponent]] = {}
        """For a tensor that may yet be inlined, the components that make it."""
        late = late_casts(graph)
        for component in graph.depth_first():
            tree = [*self._inline_sources(component), component]
            if component.id not in late and self._join_epilogue(tree):
                continue
            if self._may_wait(component):
                self._waiting[component.destinations[0]] = tree
            else:
                self._start_group(tree)

    def walk(self) -> Sequence[KernelComponent]:
        groups = sorted(self._groups, key=lambda group: group.position)
        return [member for group in groups for member in group.members]

    def accepts(self, members: Sequence[KernelComponent], joiner: KernelComponent) -> bool:
        return self._group_of[members[0].id] is self._group_of[joiner.id]

    def anchor(self, member: KernelComponent) -> KernelComponent:
        return self._group_of[member.id].anchor

    def winograd_size(self, component: KernelComponent) -> int | None:
        context, target = self.graph.context, self.target
        if not target.is_cpu:
            return gpu_winograd.SIZE if gpu_winograd.applies(component, context, target) else None
        plan = winograd.schedule(component, context, target)
        return plan.size if plan else None

    def _shape(self, tensor: int) -> tuple[int, ...]:
        return self.graph.context.infos[tensor].shape

    def _inline_sources(self, reader: KernelComponent) -> list[KernelComponent]:
        """Take in the waiting sources that suit `reader`; the rest become groups."""
        inlined: list[KernelComponent] = []
        for tensor in dict.fromkeys(reader.sources):
            if tree := self._waiting.pop(tensor, None):
                if self._has_room([*inlined, *tree], reader) and self._suits(tree, reader):
                    inlined += tree
                else:
                    self._start_group(tree, is_early=self._is_vector_of(tensor, reader))
        return inlined

    def _is_vector_of(self, tensor: int, reader: KernelComponent) -> bool:
        """Whether it is a gain or an offset, which would keep its reader out of an epilogue."""
        shape, size = self._shape(tensor), math.prod(self._shape(reader.destinations[0]))
        is_vector = math.prod(shape) == max(shape, default=1) < size
        return self.target.is_cpu and is_vector and isinstance(reader.op, ops.ELEMENTWISE)

    def _has_room(self, inlined: Sequence[KernelComponent], reader: KernelComponent) -> bool:
        tensors = {t for c in (*inlined, reader) for t in (*c.sources, *c.destinations)}
        return len(inlined) <= _MAX_INLINED and len(tensors) <= self.target.max_tensors

    def _suits(self, tree: Sequence[KernelComponent], reader: KernelComponent) -> bool:
        op, shape = reader.op, self._shape(tree[-1].destinations[0])
        if tree[-1].stage is not reader.stage or isinstance(op, ops.Concat | ops.Split):
            return False
        if isinstance(op, ops.MatMul) and isinstance(tree[-1].op, ops.Dequantize):
            return tree[-1].destinations[0] != reader.sources[0]
        if isinstance(op, ops.ELEMENTWISE):
            if math.prod(shape) == math.prod(self._shape(reader.destinations[0])):
                return True
        elif isinstance(op, _READ_ONCE) or (
            not self.target.is_cpu
            and gpu_schedule.inlines(tree, reader, self.graph.context, self.target)
        ):
            return True
        # Any other reader comes back to each element, so only an address may be inlined, and
        # only one that keeps the last axis contiguous. A network's few input channels may stride.
        strides_freely = isinstance(op, ops.Conv) and op.groups == 1 and shape[-1] <= 4
        return all(
            isinstance(c.op, (*_VIEWS, ops.Slice)) and (strides_freely or self._keeps_rows(c))
            for c in tree
        )

    def _keeps_rows(self, view: KernelComponent) -> bool:
        before, after = self._shape(view.sources[0]), self._shape(view.destinations[0])
        if isinstance(view.op, ops.Reorder):
            return view.op.sources[-1:] == (len(before) - 1,)
        if isinstance(view.op, ops.Slice):
            return view.op.steps[-1:] == (1,)
        return before[-1:] == after[-1:]

    def _feeding(self, tree: list[KernelComponent]) -> list[tuple[_Group, KernelComponent, int]]:
        """Each group that `tree` reads from, with the reader and the tensor."""
        return [
            (self._group_of[producer.id], component, tensor)
            for component in tree
            for tensor in component.sources
            if (producer := self.graph.producers.get(tensor)) and producer.id in self._group_of
        ]

    def _join_epilogue(self, tree: list[KernelComponent]) -> bool:
        """Join the latest group that feeds the last of `tree`; all else it reads is then ready."""
        joiner = tree[-1]
        if not isinstance(joiner.op, (*ops.ELEMENTWISE, *_VIEWS)):
            return False
        if not (feeding := self._feeding(tree)):
            return False
        group = max((group for group, _, _ in feeding), key=lambda group: group.position)
        edges = [(component, tensor) for source, component, tensor in feeding if source is group]
        frames = {group.frames.get(tensor) for _, tensor in edges}
        result, is_view = joiner.destinations[0], isinstance(joiner.op, _VIEWS)
        tensors = {t for c in (*group.members, *tree) for t in (*c.sources, *c.destinations)}
        if (
            any(component is not joiner for component, _ in edges)
            or len(frames) > 1
            or (frame := frames.pop()) is None
            or not (is_view or all(self._shape(t) == self._shape(result) for _, t in edges))
            or joiner.stage is not group.anchor.stage
            or len(tensors) > self.target.max_tensors
        ):
            return False
        group.frames[result] = result if is_view else frame
        group.members += tree
        self._group_of.update({component.id: group for component in tree})
        return True

    def _may_wait(self, component: KernelComponent) -> bool:
        result = component.destinations[0]
        return (
            not isinstance(component.op, _NOT_INLINED)
            and len(self.graph.readers[result]) == 1
            and self.mem_map[result].memory_type is MemoryType.VIRTUAL
        )

    def _merge_source(self, tree: list[KernelComponent]) -> list[KernelComponent]:
        """Take over the members of the depthwise group that feeds the last of `tree`, if any."""
        reader, x = tree[-1], tree[-1].sources[0]
        producer = self.graph.producers.get(x)
        group = self._group_of.get(producer.id) if producer else None
        if group is None or not self._is_separable(group.anchor, reader):
            return []
        members = group.members
        outside = [
            (tensor, component)
            for tensor in group.frames
            for component in self.graph.readers[tensor]
            if component not in members
        ]
        tensors = {t for c in (*members, *tree) for t in (*c.sources, *c.destinations)}
        if (
            outside != [(x, reader)]
            or x in reader.sources[1:]
            or len(set(group.frames.values())) > 1
            or any(self.mem_map[t].memory_type is not MemoryType.VIRTUAL for t in group.frames)
            or reader.stage is not group.anchor.stage
            or len(tensors) > self.target.max_tensors // 2
            or not self._device_merges(group.anchor, reader)
        ):
            return []
        group.members = []
        return members

    def _is_separable(self, first: KernelComponent, second: KernelComponent) -> bool:
        """Whether these are a depthwise and a pointwise convolution, with the channels last."""
        a = first.op
        return (
            isinstance(a, ops.Conv)
            and a.layout is DataLayout.NHWC
            and self._shape(first.sources[1])[:2] == (a.groups, 1)
            and a.groups > 1
            and is_pointwise(second.op)
            and all(self._shape(first.destinations[0]))
        )

    def _device_merges(self, depthwise: KernelComponent, pointwise: KernelComponent) -> bool:
        merges = separable.merges if self.target.is_cpu else gpu_schedule.merges
        return merges(depthwise, pointwise, self.graph.context, self.target)

    def _start_group(self, tree: list[KernelComponent], is_early: bool = False) -> None:
        """An early group runs as soon as its sources are made, and any other last so far."""
        anchor, tree = tree[-1], [*self._merge_source(tree), *tree]
        after: tuple[int, ...] = ()
        if is_early:
            after = max((group.position for group, _, _ in self._feeding(tree)), default=(-1,))
        group = _Group((*after, len(self._groups)), anchor, tree)
        result = anchor.destinations[0]
        if not isinstance(anchor.op, _NO_EPILOGUE):
            group.frames[result] = result
        self._groups.append(group)
        self._group_of.update({component.id: group for component in tree})
