"""A compiled model as plain values and arrays of bytes, and back.

What comes back can run, but has no graph, so it cannot be planned in another way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.backends.base import Backend
from twinfer.backends.fusion.context import WorkloadContext
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.backends.fusion.policy import FusionPolicy
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Home, Lifetime, Plan, PlannedTensor, Step, StepKind
from twinfer.backends.weights import Weights
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.options import Options
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.placement.blocks import MemBin
from twinfer.tensors.info import Padding, Region, TensorInfo, WindowInfo


class _Tensor(NamedTuple):
    stored_as: TensorType
    padding: Padding
    home: Home
    parent: str | None
    origin: Shape


class _Step(NamedTuple):
    guid: int
    kind: StepKind
    inputs: tuple[str, ...]
    """Those that it reads through handles."""
    outputs: tuple[str, ...]
    workspace: tuple[str, ...]
    label: str
    origin: tuple[str, ...]
    kernels: list[Any] | None
    """The backend's descriptions, each of which has the next of the arrays."""


@dataclass(frozen=True)
class Record:
    inputs: dict[str, TensorType]
    outputs: dict[str, tuple[str, TensorType]]
    """Each with its tensor."""
    signature: Signature
    constants: list[str]
    """Those that are outputs. They have the first of the arrays."""
    tensors: dict[str, _Tensor]
    steps: list[_Step]
    lifetimes: tuple[Lifetime, ...]
    bins: tuple[MemBin, ...]


@dataclass(frozen=True)
class _RestoredStep(Step):
    label: str = ""
    origin: tuple[str, ...] = ()


class _RestoredGroup(KernelComponentGroup):
    """A group's stored tensors, without its components."""

    inputs: tuple[int, ...] = ()


def record_of(model: CompiledModel) -> tuple[Record, list[Array]]:
    """For a model on one backend, which has a `cache_identity`."""
    optimized, plan = model.optimized, model.plan
    network, (backend,) = optimized.network, optimized.backends
    constants = [x for x in dict.fromkeys(network.outputs.values()) if x in network.constants]
    arrays = [np.ravel(network.constants[name]).view(np.uint8) for name in constants]
    steps = []
    for step in plan.steps:
        inputs, kernels = step.inputs, None
        if step.workload:
            inputs = step.workload.group.context.names_of(step.workload.inputs)
            described = backend.describe_workload(step.workload)
            kernels = [kernel for kernel, _ in described]
            arrays += [array for _, array in described]
        names = inputs, step.outputs, step.workspace
        steps.append(_Step(step.guid, step.kind, *names, step.label, step.origin, kernels))
    tensors = {
        name: _Tensor(x.info.tensor_type, x.info.padding, x.home, x.parent, x.origin)
        for name, x in plan.tensors.items()
    }
    record = Record(
        inputs=dict(optimized.inputs),
        outputs={name: (network.outputs[name], kind) for name, kind in optimized.outputs.items()},
        signature=optimized.signature,
        constants=constants,
        tensors=tensors,
        steps=steps,
        lifetimes=plan.lifetimes,
        bins=plan.bins,
    )
    return record, arrays


def restored(
    record: Record, arrays: Sequence[Array], backend: Backend, options: Options, weights: Weights
) -> tuple[OptimizedNetwork, Plan]:
    """The ends of the network, and its plan with the workloads."""
    types, remaining = record.inputs | dict(record.outputs.values()), iter(arrays)
    constants = {name: types[name].read(next(remaining).data) for name in record.constants}
    outputs = {name: tensor for name, (tensor, _) in record.outputs.items()}
    optimized = OptimizedNetwork(
        network=Network((), types, constants, tuple(record.inputs), outputs),
        inputs=record.inputs,
        outputs={name: kind for name, (_, kind) in record.outputs.items()},
        signature=record.signature,
        owners=dict.fromkeys(record.tensors, backend),
        backends=(backend,),
        options=options,
        debug=False,
        half_weights=frozenset(),
        weights=weights,
    )
    tensors = _planned_tensors(record, backend)
    context = WorkloadContext(backend, weights)
    for name, planned in tensors.items():
        context.create_tensor(planned.info, name=name)
    steps = tuple(_steps(record, remaining, context))
    return optimized, Plan(steps, tensors, record.lifetimes, record.bins)


def _planned_tensors(record: Record, backend: Backend) -> dict[str, PlannedTensor]:
    tensors: dict[str, PlannedTensor] = {}
    for name, (stored_as, padding, home, parent, origin) in record.tensors.items():
        if parent is None:
            tensors[name] = PlannedTensor(TensorInfo.of(stored_as, padding), backend, home, name)
        else:
            window = WindowInfo(tensors[parent].info, Region(origin, stored_as.shape))
            root = tensors[parent].root
            tensors[name] = PlannedTensor(window, backend, home, root, parent, origin)
    return tensors


def _steps(record: Record, arrays: Iterator[Array], context: WorkloadContext) -> Iterator[Step]:
    policy = FusionPolicy(KernelComponentGraph(context), context.mem_map)
    described: list[tuple[KernelComponentGroup, list[tuple[Any, Array]]]] = []
    for step in record.steps:
        if step.kernels is not None:
            group = _RestoredGroup(policy)
            group.inputs = tuple(context.ids[name] for name in step.inputs)
            group.outputs = tuple(context.ids[name] for name in step.outputs)
            described.append((group, [(kernel, next(arrays)) for kernel in step.kernels]))
    workloads = iter(context.backend.restore_workloads(described))
    for step in record.steps:
        yield _RestoredStep(
            step.guid,
            step.kind,
            step.inputs,
            step.outputs,
            workload=None if step.kernels is None else next(workloads),
            workspace=step.workspace,
            label=step.label,
            origin=step.origin,
        )
