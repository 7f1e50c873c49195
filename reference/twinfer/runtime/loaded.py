"""A loaded network: its plan, its workloads and its constants."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from twinfer.backends.base import Backend
from twinfer.backends.plan import Home, Plan, Step, StepKind
from twinfer.backends.workload import WorkingMemDescriptor
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.graph.network import Network
from twinfer.graph.ops import Transfer
from twinfer.graph.types import Array, TensorType
from twinfer.runtime.working_memory import (
    Allocator,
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


@dataclass(frozen=True, eq=False)
class LoadedNetwork:
    """Everything that the working-memory handles of one network share.

    A binding id is the position of an input or an output in the network's list.
    """

    id: int
    optimized: OptimizedNetwork
    input_source: MemorySource
    output_source: MemorySource
    plan: Plan
    constants: Mapping[tuple[str, Backend], OutputHandler]
    """Those that a backend reads through a handle."""

    @property
    def network(self) -> Network:
        return self.optimized.network

    @property
    def input_tensors(self) -> tuple[str, ...]:
        return self.network.inputs

    @cached_property
    def output_tensors(self) -> tuple[str, ...]:
        return tuple(self.network.outputs.values())

    @cached_property
    def layers(self) -> list[Step]:
        """The steps that have a descriptor."""
        return [step for step in self.plan.steps if step.kind is not StepKind.INPUT]

    def is_imported(self, tensor: str) -> bool:
        """Whether each run imports the caller's memory for `tensor`."""
        return tensor in self.plan.tensors and self.plan.tensors[tensor].home is Home.CALLER

    def create_working_mem_handle(self, allocator: Allocator = BinAllocator) -> WorkingMemHandle:
        plan = self.plan
        handlers, handles = self._create_handles()
        descriptors = [self._descriptor(step, handlers) for step in self.layers]
        readers: defaultdict[str, list[Coordinate]] = defaultdict(list)
        producers: dict[str, Coordinate] = {}
        for index, step in enumerate(self.layers):
            for slot, name in enumerate(_reads(step)):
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
            allocator([(plan.backend_of(b.mem_blocks[0]), b.mem_size) for b in plan.bins]),
            [
                TensorMemory(place.bin, place.offset, plan.tensors[name].info.total_size)
                for name, place in placed.items()
            ],
            [handles[name] for name in placed],
            [handle for name, handle in handles.items() if name not in placed],
            [handles[name] for name, x in plan.tensors.items() if x.home is Home.OWN],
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
        runner = _runner(step, self.optimized)
        return WorkingMemDescriptor(
            _collect(handlers.get(name) or self.constants[name, runner] for name in _reads(step)),
            _collect(handlers[name] for name in step.outputs),
            _collect(handlers[name] for name in step.workspace),
        )


def fill_constants(
    plan: Plan, optimized: OptimizedNetwork
) -> dict[tuple[str, Backend], OutputHandler]:
    """A filled handle for each constant that a step reads, on that step's backend."""
    constants = optimized.network.constants
    read = ((name, _runner(step, optimized)) for step in plan.steps for name in _reads(step))
    filled = {}
    for name, backend in dict.fromkeys(read):
        if name in constants:
            declared = optimized.network.types[name]
            fill = partial(_filled, backend, name, declared)
            filled[name, backend] = optimized.weights.share(
                constants[name], (backend, name, declared), fill
            )
    return filled


def _filled(backend: Backend, name: str, declared: TensorType, values: Array) -> OutputHandler:
    handler = OutputHandler()
    handler.set_tensor_info(TensorInfo.of(declared))
    handler.create_tensor_handles(backend.tensor_handle_factory, is_memory_managed=False)
    (handle,) = _collect([handler])
    handle.get_tensor().label = name
    handle.allocate()
    with handle.mapped() as elements:
        np.copyto(elements, values)
    return handler


def _reads(step: Step) -> tuple[str, ...]:
    """The tensors that a step reads through handles: all but the constants that it packed."""
    if step.workload:
        return step.workload.group.context.names_of(step.workload.inputs)
    return step.inputs


def _runner(step: Step, optimized: OptimizedNetwork) -> Backend:
    return optimized.owner((step.outputs or step.inputs)[0])


def _collect(handlers: Iterable[OutputHandler]) -> list[TensorHandle]:
    collector = WorkloadDataCollector()
    for handler in handlers:
        handler.collect_workload_outputs(collector)
    return collector.handles
