"""The places where a fault may be planted: the steps of a network's sound plan."""

from dataclasses import dataclass
from functools import cached_property
from types import UnionType

from twinfer.backends.plan import Plan, PlannedTensor, Step, StepKind
from twinfer.compiler.options import options_for
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer.graph import ops
from twinfer.graph.network import Network
from twinfer.graph.types import Shape
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.generate import generate
from twinfer_accel.planning.fusion import OpenCLFusion


@dataclass(frozen=True)
class Site:
    model: Network
    """As built, before any pass."""
    backend: OpenCLBackend
    plan: Plan
    position: int

    @property
    def step(self) -> Step:
        return self.plan.steps[self.position]

    @property
    def is_kernel(self) -> bool:
        return self.step.kind is StepKind.KERNEL

    @property
    def stored(self) -> str:
        """The first tensor that the step writes, or for an output hands over."""
        return (*self.step.outputs, *self.step.inputs)[0]

    @property
    def result(self) -> PlannedTensor:
        return self.plan.tensors[self.stored]

    @property
    def operands(self) -> dict[str, PlannedTensor]:
        """What the step reads, less the constants."""
        return {x: self.plan.tensors[x] for x in self.step.inputs if x in self.plan.tensors}

    @property
    def shape(self) -> Shape:
        return self.result.info.shape

    @property
    def is_float(self) -> bool:
        return self.result.info.data_type.kind == "f"

    @cached_property
    def anchor(self) -> ops.Op | None:
        """The operator that a kernel is scheduled around."""
        if (group := self.step.group) is None:
            return None
        assert isinstance(group.policy, OpenCLFusion)
        return group.policy.anchor(group.components[0]).op

    @cached_property
    def kernels(self) -> list[Kernel]:
        group, target = self.step.group, self.backend.device.target
        return [kernel for kernel, _ in generate(group, target)] if group else []

    @property
    def uses_winograd(self) -> bool:
        group = self.step.group
        return group is not None and any(map(group.policy.winograd_size, group.components))

    def covers(self, kind: type[ops.Op] | UnionType | ops.Function) -> bool:
        """Whether the step stands for such a node of the model, even one that was folded away."""
        covered = (node for node in self.model.nodes if node.origin[0] in self.step.origin)
        return any(is_a(node.op, kind) for node in covered)

    def runs(self, kind: type[ops.Op] | UnionType | ops.Function) -> bool:
        """Whether the step is a kernel that computes such an operator."""
        return self.is_kernel and any(is_a(node.op, kind) for node in self.step.nodes)


def is_a(op: ops.Op, kind: type[ops.Op] | UnionType | ops.Function) -> bool:
    if isinstance(kind, ops.Function):
        return isinstance(op, ops.Elementwise) and op.function is kind
    return isinstance(op, kind)


def sites_of(model: Network, device: str | None) -> list[Site]:
    backend = OpenCLBackend(device)
    plan = make_plan(
        optimize(model, [backend], options=options_for([backend])), builds=backend.has_workspaces
    )
    return [Site(model, backend, plan, position) for position in range(len(plan.steps))]
