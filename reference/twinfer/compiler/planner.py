"""The stages that order a plan's steps, build their workloads and place their tensors."""

from dataclasses import replace

from twinfer.backends.plan import Home, Lifetime, Plan, PlannedTensor, Step, StepKind
from twinfer.backends.workload import Workload
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.errors import PlanError
from twinfer.placement.blocks import MemoryStrategy
from twinfer.placement.validator import validate
from twinfer.tensors.info import TensorInfo


def order_steps(plan: Plan, optimized: OptimizedNetwork) -> Plan:
    """Put the steps in the first backend's order, between a step for each input and output."""
    network = optimized.network
    inputs = enumerate(network.inputs)
    outputs = enumerate(network.outputs.values(), len(network.inputs) + len(network.nodes))
    steps = (
        *(Step(guid, StepKind.INPUT, (), (name,)) for guid, name in inputs),
        *optimized.backends[0].order(plan.steps, plan.tensors),
        *(Step(guid, StepKind.OUTPUT, (name,), ()) for guid, name in outputs),
    )
    return replace(plan, steps=steps)


def declare_lifetimes(plan: Plan, optimized: OptimizedNetwork) -> Plan:
    """Ask each backend when its tensors are live."""
    lifetimes = (
        life
        for backend in dict.fromkeys(optimized.backends)
        for life in backend.lifetimes(plan.steps, plan.tensors, optimized.options.in_place)
    )
    return replace(plan, lifetimes=tuple(lifetimes))


def build_workloads(plan: Plan, optimized: OptimizedNetwork, earlier: Plan | None) -> Plan:
    """Give each kernel step its workload. A backend makes all of its own in one call."""
    made: dict[int, Workload] = {}
    if earlier:
        known = {step.guid: step.workload for step in earlier.steps}
        for step in plan.steps:
            if (workload := known[step.guid]) and _is_stored_alike(step, plan, earlier):
                made[step.guid] = workload
    for backend in dict.fromkeys(optimized.backends):
        groups = {
            step.guid: step.group
            for step in plan.steps
            if step.group and step.group.context.backend is backend and step.guid not in made
        }
        if groups:
            workloads = backend.workload_factory.create_workloads(list(groups.values()))
            made.update(zip(groups, workloads))
    return replace(plan, steps=tuple(replace(s, workload=made.get(s.guid)) for s in plan.steps))


def _is_stored_alike(step: Step, plan: Plan, other: Plan) -> bool:
    def layout(tensor: PlannedTensor) -> object:
        info = tensor.info
        return info.data_type, info.strides, info.offset_first_element, info.padding

    stored = (name for name in (*step.inputs, *step.outputs) if name in plan.tensors)
    return step.kind is StepKind.KERNEL and all(
        layout(plan.tensors[name]) == layout(other.tensors[name]) for name in stored
    )


def add_workspaces(plan: Plan) -> Plan:
    """Give each workload that asks for a workspace a tensor that lives only during its step."""
    steps, tensors, lifetimes = list(plan.steps), dict(plan.tensors), list(plan.lifetimes)
    for position, step in enumerate(plan.steps):
        if step.workload and step.workload.workspace_bytes:
            context = step.workload.group.context
            name = f"{step.outputs[0]} (workspace)"
            while name in tensors or name in context.ids:
                name += "'"
            info = TensorInfo([step.workload.workspace_bytes], "uint8")
            tensors[name] = PlannedTensor(info, context.backend, Home.ARENA, name)
            lifetimes.append(Lifetime((name,), position, position))
            steps[position] = replace(step, workspace=(name,))
    return Plan(tuple(steps), tensors, tuple(lifetimes))


def place(plan: Plan, strategy: MemoryStrategy) -> Plan:
    """Give the plan validated bins for its memory profile. No bin mixes backends."""
    profile = plan.create_memory_profile()
    bins = tuple(
        bin_
        for backend in dict.fromkeys(map(plan.backend_of, profile))
        for bin_ in strategy.optimize([b for b in profile if plan.backend_of(b) is backend])
        if bin_.mem_blocks
    )
    placed = replace(plan, bins=bins)
    try:
        validate(profile, bins)
    except PlanError as error:
        error.plan = placed
        raise
    return placed
