"""Which of a list of backends is under test, and which steps of a plan it runs."""

from collections.abc import Sequence

from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan, StepKind
from twinfer.numpy_backend.backend import NumpyBackend
from twinfer_harness.results.coverage import Coverage


def under_test(backends: Sequence[Backend]) -> Backend:
    """The first that is not the reference. The reference is under test only when it is alone."""
    return next((x for x in backends if type(x) is not NumpyBackend), backends[0])


def coverage(plan: Plan, tested: Backend) -> Coverage:
    """Counts the steps that compute. The others only copy."""
    steps = (step for step in plan.steps if step.kind in (StepKind.KERNEL, StepKind.VIEW))
    backends = [plan.tensors[step.outputs[0]].backend for step in steps]
    return Coverage(backends.count(tested), len(backends))
