"""The stages that settle how each tensor is stored: whose memory, what padding, which windows."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from twinfer.backends.fusion.context import WorkloadContext
from twinfer.backends.fusion.policy import FusionPolicy
from twinfer.backends.plan import Home, Plan, PlannedTensor, Step, StepKind
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.precision import stored_as_half
from twinfer.compiler.views import View, windows_of
from twinfer.graph.ops import Split, Transfer
from twinfer.tensors.info import Padding, Region, TensorInfo, WindowInfo

_MAX_NESTING = 16
"""A window finds its bytes through each of its parents, so a deeper one is copied instead."""


@dataclass(frozen=True)
class Outline:
    """Steps, and the tensors that are not simply dense roots in the arena."""

    steps: tuple[Step, ...]
    homes: Mapping[str, Home] = field(default_factory=dict)
    paddings: Mapping[str, Padding] = field(default_factory=dict)
    views: Mapping[str, View] = field(default_factory=dict)


def use_caller_memory(
    outline: Outline, optimized: OptimizedNetwork, inputs: bool, outputs: bool
) -> Outline:
    """Take the inputs and outputs that are imported or kept out of the arena.

    A tensor behind several outputs stays.
    """
    network, homes = optimized.network, {}
    bindings = Counter(network.outputs.values())
    ends = [(name, name, inputs) for name in network.inputs]
    for name, tensor in network.outputs.items():
        if bindings[tensor] == 1 and tensor in network.producers:
            ends.append((name, tensor, outputs))
    for name, tensor, is_imported in ends:
        if is_imported:
            homes[tensor] = Home.CALLER
        elif name in optimized.signature.kept:
            homes[tensor] = Home.OWN
    return replace(outline, homes=homes)


def pad(outline: Outline) -> Outline:
    """Give each tensor in the arena the padding that its kernels want."""
    paddings: dict[str, Padding] = {}
    for step in outline.steps:
        if group := step.group:
            for tensor, wanted in group.context.backend.padding(group).items():
                name = group.context.names[tensor]
                if name not in outline.homes:
                    _widen(paddings, name, wanted)
    return replace(outline, paddings=paddings)


def share_transfers(outline: Outline) -> Outline:
    """Let two backends import one tensor, unless it is padded or imported. Then it is copied."""
    homes, steps = dict(outline.homes), []
    for step in outline.steps:
        node = step.nodes[0]
        if node.op == Transfer(imported=True):
            ends = (*node.inputs, *node.outputs)
            if any(name in homes or any(outline.paddings.get(name, ())) for name in ends):
                step = replace(step, nodes=(replace(node, op=Transfer()),))
            else:
                homes.update(dict.fromkeys(ends, Home.SHARED))
        steps.append(step)
    return replace(outline, steps=tuple(steps), homes=homes)


def make_windows(outline: Outline, optimized: OptimizedNetwork) -> Outline:
    """Drop the kernel of each concat or split whose parts can be windows on the whole."""
    if not optimized.options.sub_tensors:
        return outline
    steps, paddings = {step.guid: step for step in outline.steps}, dict(outline.paddings)
    views: dict[str, View] = {}
    levels: dict[str, int] = {}  # Of the windows below each parent.
    single = [step for step in outline.steps if len(step.nodes) == 1]
    splits = [step for step in single if isinstance(step.nodes[0].op, Split)]
    others = [step for step in single if not isinstance(step.nodes[0].op, Split)]
    # Inner windows come first, so that the padding they need counts against an outer cut.
    for step in [*reversed(splits), *others]:
        parts = windows_of(step.nodes[0], optimized, paddings, outline.homes)
        depth = 1 + max((levels.get(name, 0) for name in parts), default=0)
        if not parts or depth > _MAX_NESTING:
            continue
        steps[step.guid] = replace(step, kind=StepKind.VIEW, group=None)
        for name, view in parts.items():
            views[name], levels[view.parent] = view, depth
            _widen(paddings, view.parent, paddings.get(name, Padding()))
    return replace(outline, steps=tuple(steps.values()), paddings=paddings, views=views)


def lay_out_tensors(outline: Outline, optimized: OptimizedNetwork) -> Plan:
    """Give each stored tensor its info, and each step a group that sees those infos."""
    network = optimized.network
    narrow = optimized.options.narrow_type
    halves = dict.fromkeys(stored_as_half(network), narrow) if narrow is not None else {}

    def depth(name: str) -> int:
        return 1 + depth(outline.views[name].parent) if name in outline.views else 0

    stored = [*network.inputs, *(name for step in outline.steps for name in step.outputs)]
    tensors: dict[str, PlannedTensor] = {}
    for name in sorted(stored, key=depth):
        declared = network.types[name]
        if view := outline.views.get(name):
            parent = tensors[view.parent]
            window = WindowInfo(parent.info, Region(view.origin, declared.shape))
            tensors[name] = replace(parent, info=window, parent=view.parent, origin=view.origin)
        else:
            info = TensorInfo.of(declared, outline.paddings.get(name, Padding()))
            if name in halves:
                info.data_type = halves[name]
            home = outline.homes.get(name, Home.ARENA)
            tensors[name] = PlannedTensor(info, optimized.owners[name], home, name)
    return Plan(_over(tensors, outline.steps), tensors)


def _over(tensors: Mapping[str, PlannedTensor], steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """The same steps, with copies of their groups that see `tensors` as they are stored."""
    infos = {name: tensor.info for name, tensor in tensors.items()}

    @functools.cache
    def stored_context(context: WorkloadContext) -> WorkloadContext:
        return context.stored_as(infos)

    @functools.cache
    def stored_policy(policy: FusionPolicy) -> FusionPolicy:
        return policy.over(stored_context(policy.graph.context))

    return tuple(
        replace(step, group=step.group.under(stored_policy(step.group.policy)))
        if step.group
        else step
        for step in steps
    )


def _widen(paddings: dict[str, Padding], name: str, wanted: Padding) -> None:
    paddings[name] = Padding(*map(max, paddings.get(name, Padding()), wanted))
