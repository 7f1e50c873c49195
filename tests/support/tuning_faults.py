"""A schedule that computes the wrong thing. The checker's child imports this."""

from contextlib import contextmanager
from unittest import mock

from twinfer_accel.kernels.code import Code
from twinfer_harness.search.tune import _using


@contextmanager
def with_broken(schedule, device, schedules):
    accumulate = Code.accumulate

    def doubled(code, total, a, b, dtype):
        for _ in range(1 + (code._choice.chosen == schedule)):
            accumulate(code, total, a, b, dtype)

    with _using(device, schedules), mock.patch.object(Code, "accumulate", doubled):
        yield
