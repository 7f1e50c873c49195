"""The three diffs of one model on one backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

import twinfer
from twinfer.backends.base import Backend
from twinfer.errors import PlanError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.memory.blocks import MemoryStrategy
from twinfer.model import Model, options_for, require_input_names
from twinfer.numpy_backend.operators import evaluate_network
from twinfer.runtime.optimize import Options, optimize
from twinfer.runtime.plan import Plan, StepKind
from twinfer.runtime.planner import Planner
from twinfer.tensors.log import Call
from twinfer_harness.findings import Finding, Kind, Naming
from twinfer_harness.inputs import generate_inputs
from twinfer_harness.plan_diff import diff_plan
from twinfer_harness.trace import Trace
from twinfer_harness.values import Judgement
from twinfer_harness.verdict import Verdict

Progress = Callable[[int, int], None]
"""Told the steps done and the steps in all."""


@dataclass(frozen=True)
class Result:
    backend: Backend
    plan: Plan
    reference_kernels: int
    """How many groups the reference makes of the same model."""
    findings: list[Finding]
    """Earliest first, with those that disagree before those that are inconclusive."""
    judgements: list[tuple[int, Judgement]] = field(default_factory=list)
    """Each with the position of its step."""
    calls: int = 0
    drift: dict[str, float] = field(default_factory=dict)
    """For each output, its largest distance from the reference's over the reference's peak."""

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict if self.findings else Verdict.AGREE

    def verdict_of(self, kind: Kind) -> Verdict:
        found = next((f.verdict for f in self.findings if f.kind is kind), Verdict.AGREE)
        has_run = kind is Kind.PLAN or self.judgements
        return found if has_run or found is Verdict.DISAGREE else Verdict.INCONCLUSIVE


def kernel_count(plan: Plan) -> int:
    return sum(step.kind is StepKind.KERNEL for step in plan.steps)


def check(
    network: Network,
    backend: Backend,
    inputs: Mapping[str, Array] | None = None,
    *,
    seed: int = 0,
    options: Options | None = None,
    strategy: MemoryStrategy | None = None,
    progress: Progress = lambda done, total: None,
) -> Result:
    """Run `network` on `backend`, and diff its plan, its map states and every stored tensor."""
    inputs = generate_inputs(network, seed) if inputs is None else inputs
    require_input_names(inputs, network.inputs)
    options, reference = options or options_for([backend]), [twinfer.backend("reference")]
    exact = optimize(network, reference, options=options_for(reference))
    groups = kernel_count(Planner(exact, twinfer.ConstantMemoryStrategy()).plan)
    log: list[Call] = []
    backend.log = log
    try:
        try:
            model = Model(network, [backend], options, strategy)
        except PlanError as error:
            if not isinstance(error.plan, Plan):
                raise
            naming = Naming(error.plan, optimize(network, [backend], options=options).network)
            found = diff_plan(naming).findings or [naming.finding(Kind.PLAN, 0, None, str(error))]
            return Result(backend, error.plan, groups, _ordered(found))
        plan = model.plan
        planned = diff_plan(Naming(plan, model.optimized.network))
        if not planned.is_in_bounds:
            return Result(backend, plan, groups, _ordered(planned.findings))
        done = iter(range(1, len(plan.steps) + 1))
        trace = Trace(model, inputs, log, lambda: progress(next(done), len(plan.steps)))
        trace.run(generate_inputs(network, seed + 1))
    finally:
        backend.log = None
    drift = _drift(network, inputs, trace.outputs) if trace.outputs else {}
    findings = _ordered([*planned.findings, *trace.findings])
    return Result(backend, plan, groups, findings, trace.judgements, len(log), drift)


def _ordered(findings: list[Finding]) -> list[Finding]:
    kinds = list(Kind)
    return sorted(
        findings, key=lambda f: (f.verdict is not Verdict.DISAGREE, f.step, kinds.index(f.kind))
    )


def _drift(
    network: Network, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> dict[str, float]:
    values = evaluate_network(network, dict(inputs))
    return {name: distance(outputs[name], values[x]) for name, x in network.outputs.items()}


def distance(got: Array, expected: Array) -> float:
    """The largest difference over the largest expected value, where that is finite."""
    finite = np.isfinite(expected)
    ours, theirs = (np.asarray(x)[finite].astype(np.float64) for x in (got, expected))
    return float(np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1))
