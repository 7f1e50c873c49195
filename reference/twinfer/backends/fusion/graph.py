"""The graph of components, and its one walk."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from twinfer.backends.fusion.components import ComponentServices, KernelComponent
from twinfer.backends.fusion.context import MemoryDescriptor, MemoryType, WorkloadContext
from twinfer.backends.fusion.stream import KernelComponentGroup, KernelComponentStream
from twinfer.errors import GraphError
from twinfer.uncopyable import Uncopyable


class KernelComponentGraph(Uncopyable):
    def __init__(self, context: WorkloadContext, services: ComponentServices | None = None) -> None:
        self.context = context
        self._services = services or ComponentServices()
        self._spare_id: int | None = None
        self.components: dict[int, KernelComponent] = {}
        self.producers: dict[int, KernelComponent] = {}
        self.readers: defaultdict[int, list[KernelComponent]] = defaultdict(list)
        """For each tensor, the components that read it, each once, in id order."""

    def add_new_component(self, cls: Callable[..., KernelComponent], *args: Any) -> int:
        """Build `cls(id, *args)` with the next id, link it by its tensors and return the id."""
        if self._spare_id is None:
            self._spare_id = self._services.next_id()
        component = cls(self._spare_id, *args)
        self._require_types(component)
        self._require_acyclic(component)
        self._spare_id = None
        self.components[component.id] = component
        for tensor in dict.fromkeys(component.sources):
            self.readers[tensor].append(component)
        for tensor in component.destinations:
            self.producers[tensor] = component
            self.readers.setdefault(tensor, [])
        return component.id

    def over(self, context: WorkloadContext) -> "KernelComponentGraph":
        """The same components, in a context that has the same tensors."""
        graph = KernelComponentGraph(context, self._services)
        graph.components, graph.producers = self.components, self.producers
        graph.readers = self.readers
        return graph

    def depth_first(self) -> list[KernelComponent]:
        """From the graph's inputs in id order, each component as soon as its sources are ready."""
        waiting = {c.id: set(c.sources) for c in self.components.values()}
        order = []
        for start in sorted(self.readers.keys() - self.producers.keys()):
            stack = [(start, reader) for reader in reversed(self.readers[start])]
            while stack:
                tensor, component = stack.pop()
                waiting[component.id].remove(tensor)
                if not waiting[component.id]:
                    order.append(component)
                    for result in reversed(component.destinations):
                        stack += [(result, reader) for reader in reversed(self.readers[result])]
        return order

    def fuse(self, mem_map: Mapping[int, MemoryDescriptor]) -> KernelComponentStream:
        """Each component joins the newest group, or starts one if the backend refuses it."""
        missing = sorted((self.readers.keys() | self.producers.keys()) - mem_map.keys())
        if missing:
            raise GraphError(f"the memory map lacks tensors {missing}")
        policy = self.context.backend.fusion_policy(self, mem_map)
        groups: list[KernelComponentGroup] = []
        for component in policy.walk():
            has_joined = groups[-1].add_component(component) if groups else False
            if not has_joined:
                groups.append(KernelComponentGroup(policy))
                groups[-1].add_component(component)
        memory = dict(mem_map)
        for group in groups:
            inside = {component.id for component in group.components}
            results = [tensor for member in group.components for tensor in member.destinations]
            for tensor in results:
                readers = {reader.id for reader in self.readers[tensor]}
                escapes = not readers or not readers <= inside
                if escapes and memory[tensor].memory_type is MemoryType.VIRTUAL:
                    size = self.context.infos[tensor].total_size
                    memory[tensor] = MemoryDescriptor(MemoryType.AUXILIARY, size)
            group.outputs = tuple(
                tensor for tensor in results if memory[tensor].memory_type is not MemoryType.VIRTUAL
            )
        return KernelComponentStream(self.context, groups, memory)

    def _require_types(self, component: KernelComponent) -> None:
        infos = self.context.infos
        for tensor in (*component.sources, *component.destinations):
            if not 0 <= tensor < len(infos):
                raise GraphError(f"{component}: the context has no tensor {tensor}")
        results = component.op.result_types([infos[t].tensor_type for t in component.sources])
        declared = [(infos[t].shape, infos[t].data_type) for t in component.destinations]
        if declared != [(result.shape, result.dtype) for result in results]:
            raise GraphError(f"{component} gives {', '.join(map(str, results))}")

    def _require_acyclic(self, component: KernelComponent) -> None:
        for position, tensor in enumerate(component.destinations):
            if tensor in self.producers or tensor in component.destinations[:position]:
                raise GraphError(f"{component}: tensor {tensor} already has a producer")
        downstream, seen = list(component.destinations), set()
        while downstream:
            tensor = downstream.pop()
            if tensor in component.sources:
                raise GraphError(f"{component} would close a cycle through tensor {tensor}")
            if tensor not in seen:
                seen.add(tensor)
                downstream += [t for c in self.readers.get(tensor, ()) for t in c.destinations]
