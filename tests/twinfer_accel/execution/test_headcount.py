"""Whether a job gets helpers, given made-up times."""

from twinfer_accel.execution.cpu.headcount import Headcount


def share_helped(headcount, helped, alone, runs=5000):
    count = 0
    for _ in range(runs):
        count += headcount.is_helped
        if headcount.untimed_runs:
            headcount.untimed_runs -= 1
        else:
            headcount.note(helped if headcount.is_helped else alone)
    return count / runs


def test_it_follows_the_quicker_way_as_that_changes():
    headcount = Headcount()
    assert share_helped(headcount, 7e-4, 4e-4) < 0.05
    assert share_helped(headcount, 3e-4, 4e-4) > 0.9
    assert share_helped(headcount, 7e-4, 4e-4, runs=50_000) < 0.1


def test_a_tie_keeps_the_helpers():
    assert share_helped(Headcount(), 4e-4, 3.8e-4) > 0.98


def test_a_long_job_is_never_tried_alone():
    assert share_helped(Headcount(), 5e-3, 1e-3) == 1
