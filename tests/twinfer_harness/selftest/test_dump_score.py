import pytest

from twinfer_harness.compare import DumpResult
from twinfer_harness.selftest.dumps import runs


@pytest.mark.full
def test_compare_meets_its_targets(twinfer_command):
    status, out, _ = twinfer_command("selftest", "--outputs", "--quick")
    assert status == 0, out
    assert "30 of 30" in out


@pytest.mark.full
def test_a_judge_that_always_agrees_fails(twinfer_command, monkeypatch):
    monkeypatch.setattr(runs, "compare", lambda *args, **kwargs: DumpResult([], [], []))
    status, out, _ = twinfer_command("selftest", "--outputs", "--quick")
    assert status == 1
    assert "missed: " in out
