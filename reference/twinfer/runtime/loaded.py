"""A loaded network: its plan, its workloads and its constants."""

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from twinfer.backends.plan import Home, Step, StepKind
from twinfer.backends.workload import WorkingMemDescriptor, Workload
from twinfer.compiler.optimize import OptimizedNetwork
from twinfer.compiler.planner import Planner
from twinfer.errors import MemoryImportError
from twinfer.graph.ops import Transfer
from twinfer.placement.blocks import MemoryStrategy
from twinfer.runtime.working_memory import (
    BinAllocator,
    Coordinate,
    InputMemDescriptorCoords,
    OutputMemDescriptorCoords,
    TensorMemory,
    WorkingMemHandle,
)
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.output_handler import OutputHandler, WorkloadDataCollector
from twinfer.tensors.storage import MemorySource

if TYPE_CHECKING:
    from twinfer.backends.base import Backend

DebugCallback = Callable[[int, int, TensorHandle], None]


class LoadedNetwork:
    """Everything that the working-memory handles of one network share.

    A binding id is the position of an input or an output in the network's list.
    """

    def __init__(
        self,
        network_id: int,
        optimized: OptimizedNetwork,
        input_source: MemorySource,
        output_source: MemorySource,
        strategy: MemoryStrategy | None,
    ) -> None:
        self.id = network_id
        self.optimized, self.network = optimized, optimized.network
        self.input_source, self.output_source = input_source, output_source
        self.input_tensors = self.network.inputs
        self.output_tensors = tuple(self.network.outputs.values())
        self.debug_callback: DebugCallback | None = None
        self._require_source(input_source, self.input_tensors)
        self._require_source(output_source, self.output_tensors)
        planner = Planner(
            optimized,
            strategy,
            imports_inputs=bool(input_source),
            imports_outputs=bool(output_source),
        )
        self.plan = planner.plan
        self.layers = [step for step in self.plan.steps if step.kind is not StepKind.INPUT]
        """The steps that have a descriptor."""
        self.workloads: dict[int, Workload] = {}
        self._reads = {step.guid: step.inputs for step in self.layers}
        for backend in dict.fromkeys(optimized.backends):
            groups = {
                step.guid: step.group
                for step in self.layers
                if step.group and step.group.context.backend is backend
            }
            made = backend.workload_factory.create_workloads(list(groups.values()))
            for guid, workload in zip(groups, made):
                self.workloads[guid] = workload
                self._reads[guid] = planner.grouping.named(workload.group, workload.inputs)
        self._constants = {
            key: self._fill_constant(*key)
            for step in self.layers
            for key in [(name, self._runner(step)) for name in self._reads[step.guid]]
            if key[0] in self.network.constants
        }

    def owner(self, tensor: str) -> "Backend":
        return self.optimized.owners.get(tensor, self.optimized.backends[0])

    def is_imported(self, tensor: str) -> bool:
        """Whether each run imports the caller's memory for `tensor`."""
        return tensor in self.plan.tensors and self.plan.tensors[tensor].home is Home.CALLER

    def create_working_mem_handle(self) -> WorkingMemHandle:
        plan = self.plan
        handlers, handles = self._create_handles()
        descriptors = [self._descriptor(step, handlers) for step in self.layers]
        readers: defaultdict[str, list[Coordinate]] = defaultdict(list)
        producers: dict[str, Coordinate] = {}
        for index, step in enumerate(self.layers):
            for slot, name in enumerate(self._reads[step.guid]):
                readers[name].append((index, slot))
            producers.update({name: (index, slot) for slot, name in enumerate(step.outputs)})
        bindings: defaultdict[str, list[int]] = defaultdict(list)
        for binding_id, name in enumerate(self.output_tensors):
            bindings[name].append(binding_id)
        placed = plan.placements
        return WorkingMemHandle(
            self.id,
            [
                InputMemDescriptorCoords(binding_id, readers[name], handles[name])
                for binding_id, name in enumerate(self.input_tensors)
            ],
            [
                OutputMemDescriptorCoords(ids, producers.get(name), readers[name])
                for name, ids in bindings.items()
            ],
            descriptors,
            {step.guid: descriptor for step, descriptor in zip(self.layers, descriptors)},
            BinAllocator([(plan.backend_of(b.mem_blocks[0]), b.mem_size) for b in plan.bins]),
            [
                TensorMemory(place.bin, place.offset, plan.tensors[name].info.total_size)
                for name, place in placed.items()
            ],
            [handles[name] for name in placed],
            [handle for name, handle in handles.items() if name not in placed],
        )

    def _create_handles(self) -> tuple[dict[str, OutputHandler], dict[str, TensorHandle]]:
        handlers: dict[str, OutputHandler] = {}
        handles: dict[str, TensorHandle] = {}
        for name, planned in self.plan.tensors.items():
            factory, info = planned.backend.tensor_handle_factory, planned.info
            handler = handlers[name] = OutputHandler()
            handler.set_tensor_info(info)
            if planned.parent is None:
                handler.create_tensor_handles(factory, is_memory_managed=False)
            else:
                parent = handles[planned.parent]
                handler.set_data(
                    factory.create_sub_tensor_handle(parent, info.shape, planned.origin)
                )
            (handles[name],) = _collect([handler])
            handles[name].get_tensor().label = name
        for step in self.layers:
            if step.kind is StepKind.TRANSFER and step.nodes[0].op == Transfer(imported=True):
                info = self.plan.tensors[step.inputs[0]].info
                shared = np.empty(info.shape, info.data_type)
                for name in (*step.inputs, *step.outputs):
                    handles[name].import_memory(shared, MemorySource.MALLOC)
        return handlers, handles

    def _descriptor(self, step: Step, handlers: dict[str, OutputHandler]) -> WorkingMemDescriptor:
        read = (
            handlers.get(name) or self._constants[name, self._runner(step)]
            for name in self._reads[step.guid]
        )
        return WorkingMemDescriptor(
            _collect([*read]), _collect([handlers[x] for x in step.outputs])
        )

    def _runner(self, step: Step) -> "Backend":
        return self.owner((step.outputs or step.inputs)[0])

    def _fill_constant(self, name: str, backend: "Backend") -> OutputHandler:
        handler = OutputHandler()
        handler.set_tensor_info(TensorInfo.of(self.network.types[name]))
        handler.create_tensor_handles(backend.tensor_handle_factory, is_memory_managed=False)
        (handle,) = _collect([handler])
        handle.get_tensor().label = name
        handle.allocate()
        with handle.mapped() as elements:
            np.copyto(elements, self.network.constants[name])
        return handler

    def _require_source(self, source: MemorySource, tensors: tuple[str, ...]) -> None:
        for backend in map(self.owner, tensors):
            if source and not source & backend.import_flags:
                raise MemoryImportError(f"backend {backend.name!r} cannot import from {source!r}")


def _collect(handlers: list[OutputHandler]) -> list[TensorHandle]:
    collector = WorkloadDataCollector()
    for handler in handlers:
        handler.collect_workload_outputs(collector)
    return collector.handles
