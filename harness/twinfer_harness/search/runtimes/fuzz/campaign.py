"""Checks a runtime on one fuzzed ONNX model after another."""

from collections.abc import Callable, Iterable, Iterator

from twinfer.errors import UnsupportedError
from twinfer_harness.isolation import Checker, in_parallel
from twinfer_harness.search.fuzz.campaign import CaseResult
from twinfer_harness.search.runtimes.check import Inquiry, inquire
from twinfer_harness.search.runtimes.cures import optimiser_cures
from twinfer_harness.search.runtimes.fuzz.generator import onnx_case
from twinfer_harness.search.runtimes.opinions import STANDARD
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
        inquiry = inquire(examiner, case, is_shallow=True)
    except UnsupportedError as error:
        return CaseResult(seed, len(case.steps), None, Symptom.of_error(error))
    verdict = inquiry.evidence.verdict
    symptom = None if verdict is Verdict.AGREE else _symptom(examiner, inquiry)
    return CaseResult(seed, len(case.steps), verdict, symptom)


def _symptom(examiner: Examiner, inquiry: Inquiry) -> Symptom:
    """Faults are taken to have one cause if they have one optimiser, or else the same operators."""
    evidence, fault = inquiry.evidence, inquiry.evidence.fault
    kind = fault.kind.value
    if fault.fits:
        return Symptom(kind, f"it fits {fault.fits}")
    if evidence.verdict is Verdict.INCONCLUSIVE:
        return Symptom(kind, fault.message)
    message = "wrong results" if fault.worst else fault.message
    if inquiry.is_confirmed:
        message += f", as {STANDARD.name} confirms"
    if inquiry.piece and (cures := optimiser_cures(examiner, inquiry.piece)):
        return Symptom(kind, f"{message}; {' or '.join(cures)} cures it")
    operators = {node.kind for node in evidence.case.steps if node.name in fault.nodes}
    return Symptom(kind, message, fault.nodes, "+".join(sorted(operators)))
