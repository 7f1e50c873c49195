"""Which of a list of backends is under test, and which steps of a plan it runs."""

from collections.abc import Sequence

from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan, StepKind
from twinfer.numpy_backend.backend import NumpyBackend
from twinfer_harness.results.coverage import Coverage


def is_reference(backend: Backend) -> bool:
    return type(backend) is NumpyBackend


def under_test(backends: Sequence[Backend]) -> Backend:
    """The first that is not the reference. The reference is under test only when it is alone."""
    return next((backend for backend in backends if not is_reference(backend)), backends[0])


def coverage(plan: Plan, tested: Backend) -> Coverage:
    backends = list(runners(plan).values())
    return Coverage(backends.count(tested), len(backends))


def runners(plan: Plan) -> dict[int, Backend]:
    """The backend of each step that computes, by position. The other steps only copy."""
    return {
        position: plan.tensors[step.outputs[0]].backend
        for position, step in enumerate(plan.steps)
        if step.kind in (StepKind.KERNEL, StepKind.VIEW)
    }
