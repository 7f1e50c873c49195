"""Turns a network's nodes into steps, through the component graph."""

import itertools
from collections.abc import Iterator, Sequence

from twinfer.backends.base import Backend
from twinfer.backends.fusion.components import KernelComponent, Stage
from twinfer.backends.fusion.context import MemoryType, WorkloadContext
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.backends.plan import Step, StepKind
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.precision import stored_as_half
from twinfer.graph.network import Network, Node
from twinfer.graph.ops import Transfer
from twinfer.tensors.info import TensorInfo


def group(optimized: OptimizedNetwork) -> tuple[Step, ...]:
    """The steps between the inputs and the outputs, in a topological order.

    A step's guid is the position of its first node, counted after the inputs.
    """
    network, runs = optimized.network, _runs(optimized)
    private = {name for run in runs for name in _private_tensors(network, run)}
    contexts = {backend: _context(optimized, backend, private) for backend in optimized.backends}
    steps: list[Step] = []
    for run in runs:
        first = run[0]
        if isinstance(first.op, Transfer):
            guid = _guid(network, first)
            steps.append(Step(guid, StepKind.TRANSFER, first.inputs, first.outputs, (first,)))
        else:
            steps += _fuse(network, contexts[optimized.owner(first.outputs[0])], run)
    return tuple(steps)


def _runs(optimized: OptimizedNetwork) -> list[list[Node]]:
    """The stretches of nodes within which one backend may fuse."""

    def key(node: Node) -> Node | Backend:
        if isinstance(node.op, Transfer) or not optimized.options.fusion:
            return node
        return optimized.owner(node.outputs[0])

    return [list(run) for _, run in itertools.groupby(optimized.network.nodes, key)]


def _private_tensors(network: Network, run: Sequence[Node]) -> Iterator[str]:
    """The results of `run` that nothing outside it needs."""
    inside = set(run)
    for node in run:
        for name in node.outputs:
            if name not in network.output_tensors and inside.issuperset(network.readers[name]):
                yield name


def _context(optimized: OptimizedNetwork, backend: Backend, private: set[str]) -> WorkloadContext:
    """Every backend's context holds all the tensors, so each has the same id in all of them."""
    network = optimized.network
    context = WorkloadContext(backend, optimized.weights)
    context.derivations = network.derivations
    context.allows_winograd = optimized.options.winograd
    context.precision = optimized.options.precision
    if optimized.options.narrow_type is not None:
        context.halves = stored_as_half(network)
    used = dict.fromkeys(name for node in network.nodes for name in (*node.inputs, *node.outputs))
    # Fusion's walk starts from the lowest ids. With the constants first, it follows the data.
    for name in sorted(used, key=lambda name: name not in network.constants):
        if name in network.constants:
            context.create_constant(network.constants[name], name)
        else:
            memory_type = MemoryType.VIRTUAL if name in private else MemoryType.USER
            context.create_tensor(TensorInfo.of(network.types[name]), memory_type, name)
    return context


def _fuse(network: Network, context: WorkloadContext, nodes: Sequence[Node]) -> Iterator[Step]:
    graph = KernelComponentGraph(context)
    for node in nodes:
        sources = [context.ids[name] for name in node.inputs]
        results = [context.ids[name] for name in node.outputs]
        graph.add_new_component(KernelComponent, node.op, sources, results, Stage.RUN, node.origin)
    for fused in graph.fuse({tensor: context.mem_map[tensor] for tensor in graph.readers}).groups:
        members = tuple(nodes[component.id] for component in fused.components)
        inputs, outputs = context.names_of(fused.inputs), context.names_of(fused.outputs)
        guid = min(_guid(network, node) for node in members)
        yield Step(guid, StepKind.KERNEL, inputs, outputs, members, fused)


def _guid(network: Network, node: Node) -> int:
    return len(network.inputs) + network.positions[node.outputs[0]]
