"""Which of a list of backends is under test, and which steps of a plan it runs."""

from collections.abc import Sequence

from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan, StepKind
from twinfer.numpy_backend.backend import NumpyBackend
from twinfer_harness.diffs.values.evidence import ALL_EMPTY
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.results.judgement import Judgement


def under_test(backends: Sequence[Backend]) -> Backend:
    """The first that is not the reference. The reference is under test only when it is alone."""
    return next((x for x in backends if type(x) is not NumpyBackend), backends[0])


def coverage(plan: Plan, tested: Backend) -> Coverage:
    backends = list(_computing(plan).values())
    return Coverage(backends.count(tested), len(backends))


def lack_of_evidence(plan: Plan, tested: Backend, judged: Sequence[tuple[int, Judgement]]) -> str:
    """Why a run of `plan` showed nothing of how `tested` computes, if that is so."""
    backends = _computing(plan)
    if not backends:
        return "no step computes, so only copies were tested; constants are folded at import"
    if not any(backends.get(step) is tested and each.elements for step, each in judged):
        return ALL_EMPTY
    return ""


def _computing(plan: Plan) -> dict[int, Backend]:
    """The backend of each step that computes, by its position. The other steps only copy."""
    return {
        position: plan.tensors[step.outputs[0]].backend
        for position, step in enumerate(plan.steps)
        if step.kind in (StepKind.KERNEL, StepKind.VIEW)
    }
