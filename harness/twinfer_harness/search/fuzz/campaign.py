"""Checks a backend on one fuzzed case after another, in several processes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from twinfer.errors import TwinferError, UnsupportedError
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import STEP_SECONDS, Checker, Job, in_parallel
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.results.result import Result
from twinfer_harness.search.fuzz.accepted import fuzz_job
from twinfer_harness.search.symptom import Symptom, disagreements
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class CaseResult:
    seed: int
    nodes: int
    verdict: Verdict | None
    """None if the backend refused the case."""
    symptom: Symptom | None = None
    coverage: Coverage = field(default_factory=Coverage)


def by_symptom(results: Iterable[CaseResult], verdict: Verdict | None) -> list[list[CaseResult]]:
    """Those of one signature together: the commonest group first, its smallest case first."""
    merged: dict[object, list[CaseResult]] = {}
    for result in sorted(results, key=lambda result: (result.nodes, result.seed)):
        if result.verdict is verdict and result.symptom:
            merged.setdefault(result.symptom.signature, []).append(result)
    return sorted(merged.values(), key=len, reverse=True)


def run_case(checker: Checker, template: Job, seed: int) -> CaseResult:
    nodes = 0
    try:
        job = checker.call(fuzz_job, template, seed)
        network, nodes = job.network, len(job.network.nodes)
        result = checker.run(job)
    except TwinferError as error:
        verdict = None if isinstance(error, UnsupportedError) else Verdict.DISAGREE
        return CaseResult(seed, nodes, verdict, Symptom.of_error(error))
    if faults := disagreements(result, network):
        verdict = Verdict.INCONCLUSIVE if faults[0].is_overflow else Verdict.DISAGREE
        return CaseResult(seed, nodes, verdict, faults[0], result.coverage)
    doubt = Symptom.of_finding(result.findings[0], network) if result.findings else None
    return CaseResult(seed, nodes, result.verdict, doubt, result.coverage)


def campaign(
    template: Job, seeds: Iterable[int], jobs: int = 1, step_seconds: float = STEP_SECONDS
) -> Iterator[CaseResult]:
    """The results as they come. Each case takes the place of the network in `template`.

    An unusable backend or device raises its error. Any later error is a failure of its case.
    """
    return in_parallel(
        lambda checker, seed: run_case(checker, template, seed),
        seeds,
        jobs,
        step_seconds,
        prepare=lambda checker: require_usable(template, checker.run),
    )


def require_usable(job: Job, run: Callable[[Job], Result]) -> None:
    """Raise if the job's backend or device fails whatever the network."""
    with suppress(UnsupportedError):
        run(replace(job, network=trivial_network(), inputs=None))
