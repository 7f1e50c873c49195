"""The three diffs of one model on one backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import twinfer
from twinfer.api.arrays import as_input, require_input_names
from twinfer.api.compiled import CompiledModel
from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.compiler.assignment import with_loops_for
from twinfer.compiler.options import Options, options_for
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer.compiler.precision import stored_as_half
from twinfer.errors import PlanError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.placement.blocks import MemoryStrategy
from twinfer.tensors.log import Call
from twinfer_harness.batches import reference_outputs
from twinfer_harness.diffs.coverage import coverage, lack_of_evidence, under_test
from twinfer_harness.diffs.plans import diff_plan
from twinfer_harness.diffs.runs import Runs
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.results.arithmetic import arithmetic_named, of_precision
from twinfer_harness.results.findings import Finding, Kind, Naming
from twinfer_harness.results.result import PlanRecord, Result
from twinfer_harness.verdict import Verdict

Watcher = Callable[[Result, int | None], None]
"""Told the result so far, which holds the plan, and the position of the step about to run.

The position is None when the step has run, and the harness's own work begins.
"""


def check(
    network: Network,
    backend: Backend | Sequence[Backend],
    inputs: Mapping[str, Array] | None = None,
    *,
    seed: int = 0,
    options: Options | None = None,
    arithmetic: str | None = None,
    strategy: MemoryStrategy | None = None,
    with_code: bool = False,
    watcher: Watcher = lambda planned, position: None,
    on_outputs: Callable[[Mapping[str, Array]], None] = lambda outputs: None,
) -> Result:
    """Run `network` on `backend`, and diff its plan, its map states and every stored tensor.

    With a list of backends, each layer runs on the first that accepts it. `arithmetic` names
    how the backend computes, if more coarsely than its precision and its steps declare.
    `on_outputs` is shown those of the traced run.
    """
    backends = [backend] if isinstance(backend, Backend) else list(backend)
    network = with_loops_for(backends[0], network)
    inputs = generate_inputs(network, seed) if inputs is None else inputs
    inputs = network.signature.unaliased(inputs)
    require_input_names(inputs, network.inputs)
    inputs = {name: as_input(name, inputs[name], network.types[name]) for name in network.inputs}
    options = options or options_for(backends)
    declared = arithmetic_named(arithmetic) if arithmetic else of_precision(options.precision)
    log: list[Call] = []
    for each in backends:
        each.log = log
    try:
        try:
            model = CompiledModel(network, backends, options, strategy)
        except PlanError as error:
            if not isinstance(error.plan, Plan):
                raise
            naming = Naming(error.plan, optimize(network, backends, options=options).network)
            found = diff_plan(naming).findings or [naming.finding(Kind.PLAN, 0, None, str(error))]
            return _planned(network, backends, options, naming, found, with_code)
        naming = Naming(model.plan, model.optimized.network)
        plan_diff = diff_plan(naming)
        planned = _planned(network, backends, options, naming, plan_diff.findings, with_code)
        if not plan_diff.is_in_bounds or planned.coverage.is_none:
            return planned
        other_inputs = generate_inputs(network, seed + 1)
        runs = Runs(network, model, other_inputs, partial(watcher, planned), declared)
        trace = runs.judge(inputs, log)
    finally:
        for each in backends:
            each.log = None
    on_outputs(trace.outputs)
    findings = [*planned.findings, *runs.findings]
    lack = lack_of_evidence(model.plan, under_test(backends), trace.judgements)
    if lack and not findings:
        findings = [_untested(lack)]
    return replace(
        planned,
        findings=findings,
        judgements=trace.judgements,
        calls=trace.calls,
        runs=tuple(runs.names),
        arithmetic=arithmetic or planned.arithmetic,
        blank_outputs=[
            name for name, x in trace.outputs.items() if x.size and not np.isfinite(x).any()
        ],
        drift=_drift(network, inputs, trace.outputs) if trace.outputs else {},
    )


def _planned(
    network: Network,
    backends: Sequence[Backend],
    options: Options,
    naming: Naming,
    found: list[Finding],
    with_code: bool,
) -> Result:
    reference = [twinfer.backend("reference")]
    exact = optimize(network, reference, options=options_for(reference))
    theirs = Naming(make_plan(exact, twinfer.ConstantMemoryStrategy(), builds=False), exact.network)
    tested = under_test(backends)
    covered = coverage(naming.plan, tested)
    if covered.is_none:
        found = [_untested(f"{covered.describe(tested.name)}, so nothing was tested")]
    return Result(
        backend=tested.name,
        device=tested.device_name,
        device_class=tested.device_class,
        options=options,
        plan=PlanRecord.of(naming, with_code),
        reference_kernels=PlanRecord.of(theirs).kernels,
        float_tensors=frozenset(stored_as_half(network)),
        findings=found,
        other_backends=tuple(each.name for each in backends if each is not tested),
        coverage=covered,
        signature=network.signature,
        arithmetic=str(options.precision),
    )


def _untested(message: str) -> Finding:
    return Finding(Kind.VALUE, 0, (), "", message, verdict=Verdict.INCONCLUSIVE)


def _drift(
    network: Network, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> dict[str, float]:
    expected = reference_outputs(network, inputs)
    return {name: distance(outputs[name], y) for name, y in expected.items()}


@np.errstate(all="ignore")
def distance(got: Array, expected: Array) -> float:
    """The largest difference over the largest expected value, where that is finite."""
    finite = np.isfinite(expected)
    ours, theirs = (np.asarray(x)[finite].astype(np.float64) for x in (got, expected))
    return float(np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1))
