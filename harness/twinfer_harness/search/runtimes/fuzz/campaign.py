"""Checks a runtime on one fuzzed ONNX model after another."""

from collections.abc import Callable, Iterable, Iterator

from twinfer.errors import UnsupportedError
from twinfer_harness.isolation import Checker, in_parallel
from twinfer_harness.search.fuzz.campaign import CaseResult
from twinfer_harness.search.runtimes.check import inquire
from twinfer_harness.search.runtimes.fuzz.generator import onnx_case
from twinfer_harness.search.runtimes.trials import Examiner
from twinfer_harness.search.symptom import Symptom
from twinfer_harness.verdict import Verdict


def runtime_campaign(
    examiner_on: Callable[[Checker], Examiner], seeds: Iterable[int], jobs: int, seconds: float
) -> Iterator[CaseResult]:
    """The results as they come. Each fault is placed, so that those of one cause can be merged."""
    return in_parallel(lambda checker, seed: _run(examiner_on(checker), seed), seeds, jobs, seconds)


def _run(examiner: Examiner, seed: int) -> CaseResult:
    case = onnx_case(seed)
    try:
        evidence = inquire(examiner, case).evidence
    except UnsupportedError as error:
        return CaseResult(seed, len(case.steps), None, Symptom.of_error(error))
    if evidence.verdict is Verdict.AGREE:
        return CaseResult(seed, len(case.steps), Verdict.AGREE)
    fault = evidence.fault
    kinds = "+".join(sorted({node.kind for node in case.steps if node.name in fault.nodes}))
    message = f"it fits {fault.fits}" if fault.fits else fault.message
    if evidence.verdict is Verdict.INCONCLUSIVE or fault.fits:
        kinds = ""
    symptom = Symptom(fault.kind.value, message, fault.nodes, kinds)
    return CaseResult(seed, len(case.steps), evidence.verdict, symptom)
