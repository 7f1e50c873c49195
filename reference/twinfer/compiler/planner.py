"""Makes the plan of an optimised network. Nothing is compiled or allocated here."""

from collections import Counter
from dataclasses import replace

import numpy as np

from twinfer.backends.plan import Home, Plan, PlannedTensor, Step, StepKind
from twinfer.compiler.grouping import Grouping
from twinfer.compiler.optimize import OptimizedNetwork
from twinfer.compiler.precision import stored_as_half
from twinfer.compiler.views import View, windows_of
from twinfer.errors import PlanError
from twinfer.graph.ops import Split, Transfer
from twinfer.placement.blocks import MemBin, MemoryStrategy
from twinfer.placement.search import SearchStrategy
from twinfer.placement.validator import validate
from twinfer.tensors.info import Padding, Region, TensorInfo, WindowInfo

_MAX_NESTING = 16
"""A window finds its bytes through each of its parents, so a deeper one is copied instead."""


class Planner:
    """`plan` is the result; the infos of each step's group are brought in line with it."""

    def __init__(
        self,
        optimized: OptimizedNetwork,
        strategy: MemoryStrategy | None = None,
        *,
        imports_inputs: bool = False,
        imports_outputs: bool = False,
    ) -> None:
        self._optimized, self._network = optimized, optimized.network
        self.grouping = Grouping(optimized)
        self._homes = self._caller_tensors(imports_inputs, imports_outputs)
        self._paddings = self._wanted_paddings()
        self._views: dict[str, View] = {}
        self._depths: dict[str, int] = {}
        """How many levels of windows each parent has."""
        steps = [self._settle_transfer(step) for step in self.grouping.steps]
        steps = self._settle_views(steps)
        tensors = self._tensors(steps)
        for context, names in self.grouping.names.items():
            for tensor, name in enumerate(names):
                if name in tensors:
                    context.infos[tensor] = tensors[name].info
        steps = self._with_bindings(optimized.backends[0].order(steps, tensors))
        lifetimes = [
            life
            for backend in dict.fromkeys(optimized.backends)
            for life in backend.lifetimes(steps, tensors, optimized.options.in_place)
        ]
        plan = Plan(tuple(steps), tensors, tuple(lifetimes))
        self.plan = replace(plan, bins=place(plan, strategy or SearchStrategy()))

    def _caller_tensors(self, imports_inputs: bool, imports_outputs: bool) -> dict[str, Home]:
        network = self._network
        names = list(network.inputs) if imports_inputs else []
        if imports_outputs:
            bindings = Counter(network.outputs.values())
            names += [name for name, n in bindings.items() if n == 1 and name in network.producers]
        return dict.fromkeys(names, Home.CALLER)

    def _wanted_paddings(self) -> dict[str, Padding]:
        paddings: dict[str, Padding] = {}
        for step in self.grouping.steps:
            if group := step.group:
                for tensor, wanted in group.context.backend.padding(group).items():
                    (name,) = self.grouping.named(group, [tensor])
                    if name not in self._homes:
                        paddings[name] = _union(paddings.get(name), wanted)
        return paddings

    def _settle_transfer(self, step: Step) -> Step:
        """An import needs memory without padding that nothing else imports; else it is a copy."""
        node = step.nodes[0]
        if node.op != Transfer(imported=True):
            return step
        ends = (*node.inputs, *node.outputs)
        if any(name in self._homes or any(self._paddings.get(name, ())) for name in ends):
            return replace(step, nodes=(replace(node, op=Transfer()),))
        self._homes.update(dict.fromkeys(ends, Home.SHARED))
        return step

    def _settle_views(self, steps: list[Step]) -> list[Step]:
        """Inner windows first, so that the padding they need counts against an outer cut."""
        splits = [step for step in steps if isinstance(step.nodes[0].op, Split)]
        settled = {step.guid: self._settle_view(step) for step in reversed(splits)}
        return [settled.get(step.guid) or self._settle_view(step) for step in steps]

    def _settle_view(self, step: Step) -> Step:
        if not self._optimized.options.sub_tensors or len(step.nodes) > 1:
            return step
        views = windows_of(step.nodes[0], self._optimized, self._paddings, self._homes)
        depth = 1 + max((self._depths.get(name, 0) for name in views), default=0)
        if depth > _MAX_NESTING:
            return step
        self._depths.update({view.parent: depth for view in views.values()})
        self._views.update(views)
        for name, view in views.items():
            if wanted := self._paddings.get(name):
                self._paddings[view.parent] = _union(self._paddings.get(view.parent), wanted)
        return replace(step, kind=StepKind.VIEW, group=None) if views else step

    def _tensors(self, steps: list[Step]) -> dict[str, PlannedTensor]:
        network, owners = self._network, self._optimized.owners
        lineages = {}
        for name in (*network.inputs, *(name for step in steps for name in step.outputs)):
            lineage = lineages[name] = [name]
            while lineage[-1] in self._views:
                lineage.append(self._views[lineage[-1]].parent)
        halves = stored_as_half(network) if self._optimized.options.precision == "float16" else ()
        tensors: dict[str, PlannedTensor] = {}
        for name in sorted(lineages, key=lambda name: len(lineages[name])):
            declared = network.types[name]
            if view := self._views.get(name):
                parent = tensors[view.parent]
                window = WindowInfo(parent.info, Region(view.origin, declared.shape))
                tensors[name] = replace(parent, info=window, parent=view.parent, origin=view.origin)
            else:
                info = TensorInfo.of(declared, self._paddings.get(name, Padding()))
                if name in halves:
                    info.data_type = np.dtype(np.float16)
                home = self._homes.get(name, Home.ARENA)
                tensors[name] = PlannedTensor(info, owners[name], home, name)
        return tensors

    def _with_bindings(self, steps: list[Step]) -> list[Step]:
        network = self._network
        first_output = len(network.inputs) + len(network.nodes)
        inputs = enumerate(network.inputs)
        outputs = enumerate(network.outputs.values(), first_output)
        return [
            *(Step(guid, StepKind.INPUT, (), (name,)) for guid, name in inputs),
            *steps,
            *(Step(guid, StepKind.OUTPUT, (name,), ()) for guid, name in outputs),
        ]


def place(plan: Plan, strategy: MemoryStrategy) -> tuple[MemBin, ...]:
    """Validated bins for the plan's memory profile. No bin mixes backends."""
    profile = plan.create_memory_profile()
    bins = [
        bin_
        for backend in dict.fromkeys(map(plan.backend_of, profile))
        for bin_ in strategy.optimize([b for b in profile if plan.backend_of(b) is backend])
        if bin_.mem_blocks
    ]
    try:
        validate(profile, bins)
    except PlanError as error:
        error.plan = replace(plan, bins=tuple(bins))
        raise
    return tuple(bins)


def _union(held: Padding | None, wanted: Padding) -> Padding:
    return Padding(*map(max, held or Padding(), wanted))
