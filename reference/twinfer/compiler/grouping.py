"""Turns a network's nodes into steps, through the component graph."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from twinfer.backends.fusion.components import ComponentServices, KernelComponent
from twinfer.backends.fusion.context import MemoryType, WorkloadContext
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Step, StepKind
from twinfer.compiler.optimize import OptimizedNetwork
from twinfer.graph.network import Node
from twinfer.graph.ops import Transfer
from twinfer.tensors.info import TensorInfo

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


@dataclass
class Grouping:
    """The steps between a network's inputs and outputs, in a topological order.

    A step's guid is the position of its first node, counted after the inputs.
    """

    optimized: OptimizedNetwork
    steps: list[Step] = field(default_factory=list)
    names: dict[WorkloadContext, list[str]] = field(default_factory=dict)
    """The network's name for each tensor id of each context."""

    def __post_init__(self) -> None:
        network, owners = self.optimized.network, self.optimized.owners
        self._guids = {node: len(network.inputs) + i for i, node in enumerate(network.nodes)}

        def runner(node: Node) -> "Backend | None":
            return None if isinstance(node.op, Transfer) else owners[node.outputs[0]]

        for backend, run in itertools.groupby(network.nodes, runner):
            if backend is None:
                self.steps += [
                    Step(self._guids[node], StepKind.TRANSFER, node.inputs, node.outputs, (node,))
                    for node in run
                ]
            elif self.optimized.options.fusion:
                self.steps += self._fuse(backend, list(run))
            else:
                self.steps += [step for node in run for step in self._fuse(backend, [node])]

    def _fuse(self, backend: "Backend", nodes: Sequence[Node]) -> Iterator[Step]:
        network, inside = self.optimized.network, set(nodes)
        context = WorkloadContext(backend)
        context.allows_winograd = self.optimized.options.winograd
        used = dict.fromkeys(name for node in nodes for name in (*node.inputs, *node.outputs))
        # The walk starts from the lowest ids. With the constants first, it follows the data.
        names = self.names[context] = sorted(used, key=lambda name: name not in network.constants)
        for name in names:
            if name in network.constants:
                context.create_constant(network.constants[name])
                continue
            private = network.producers.get(name) in inside and name not in network.output_tensors
            private = private and inside.issuperset(network.readers[name])
            memory_type = MemoryType.VIRTUAL if private else MemoryType.USER
            context.create_tensor(TensorInfo.of(network.types[name]), memory_type)
        ids = {name: tensor for tensor, name in enumerate(names)}
        graph = KernelComponentGraph(context, ComponentServices())
        for node in nodes:
            sources, results = ([ids[x] for x in side] for side in (node.inputs, node.outputs))
            graph.add_new_component(KernelComponent, node.op, sources, results)
        for group in graph.fuse(context.mem_map).groups:
            members = tuple(nodes[component.id] for component in group.components)
            inputs, outputs = self.named(group, group.inputs), self.named(group, group.outputs)
            guid = min(self._guids[node] for node in members)
            yield Step(guid, StepKind.KERNEL, inputs, outputs, members, group)

    def named(self, group: KernelComponentGroup, tensors: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.names[group.context][tensor] for tensor in tensors)
