"""Finds the switches that make a disagreement go away."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from twinfer.compiler.options import Options
from twinfer.compiler.passes import run_passes
from twinfer.errors import UnsupportedError
from twinfer.graph import ops
from twinfer.placement.strategies import ConstantMemoryStrategy
from twinfer_harness.isolation import Job
from twinfer_harness.results.result import Result
from twinfer_harness.verdict import Verdict


def find_cures(job: Job, options: Options, run: Callable[[Job], Result]) -> list[str]:
    """Check `job`, which disagrees under `options`, again with one mechanism changed at a time."""
    plain = replace(job, with_code=False)
    return [name for name, variant in _variants(plain, options) if _is_cured(variant, run)]


def _is_cured(variant: Job, run: Callable[[Job], Result]) -> bool:
    """Without some pass, a partial backend may refuse the faulty layer. That is no cure."""
    try:
        result = run(variant)
    except UnsupportedError:
        return False
    return result.verdict is not Verdict.DISAGREE and not result.coverage.is_none


def _variants(job: Job, options: Options) -> Iterator[tuple[str, Job]]:
    yield "no fusion", replace(job, options=replace(options, fusion=False))
    private = replace(job, options=replace(options, in_place=False))
    yield "no memory reuse", replace(private, strategy=ConstantMemoryStrategy())
    yield "no sub-tensors", replace(job, options=replace(options, sub_tensors=False))
    waiting = replace(options, wait_after_each_step=True)
    yield "waiting after every kernel", replace(job, options=waiting)
    usual = run_passes(job.network, options.passes).nodes
    if options.winograd and any(_may_be_winograd(node.op) for node in usual):
        yield "no Winograd", replace(job, options=replace(options, winograd=False))
    for name in options.passes:
        others = [other for other in options.passes if other != name]
        if run_passes(job.network, others).nodes != usual:
            yield f"no {name}", replace(job, options=replace(options, passes=others))


def _may_be_winograd(op: ops.Op) -> bool:
    return (
        isinstance(op, ops.Conv)
        and op.groups == 1
        and (op.window.kernel, op.window.strides) == ((3, 3), (1, 1))
    )
