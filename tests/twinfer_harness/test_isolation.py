"""A device that dies or hangs is a finding, and the checker carries on."""

import multiprocessing
import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial

import pytest

import twinfer
from support import reference_faults as faults
from support.dying import dying_once, killed_once
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.verdict import Verdict


@pytest.mark.parametrize(("fault", "words"), [(faults.crash, "SIGSEGV"), (faults.hang, "hung")])
def test_the_step_is_named(fault, words, model_file):
    job = Job(twinfer.read_model(model_file), "reference")
    with Checker(step_seconds=3) as checker:
        result = checker.run(replace(job, context=fault))
        (finding,) = result.findings
        assert (result.verdict, finding.nodes) == (Verdict.DISAGREE, ("second",))
        assert words in finding.message
        assert checker.run(job).verdict is Verdict.AGREE


def test_an_error_keeps_its_class(model_file):
    with Checker() as checker, pytest.raises(twinfer.DeviceError, match="abacus"):
        checker.run(Job(twinfer.read_model(model_file), device="abacus"))


def test_a_child_ignores_ctrl_c_from_its_start(model_file):
    def interrupt():
        while not (children := multiprocessing.active_children()):
            time.sleep(0.01)
        os.kill(children[0].pid, signal.SIGINT)

    job = Job(twinfer.read_model(model_file), "reference")
    threading.Thread(target=interrupt, daemon=True).start()
    with Checker() as checker:
        assert checker.run(job).verdict is Verdict.AGREE


def test_the_device_is_not_blamed_for_the_harness(model_file):
    job = Job(twinfer.read_model(model_file), "reference")
    with Checker(step_seconds=1) as checker:
        assert checker.run(replace(job, context=faults.slow_judge)).verdict is Verdict.AGREE
        result = checker.run(replace(job, context=faults.broken_judge))
    assert result.verdict is Verdict.INCONCLUSIVE
    assert "KeyError('lost')" in result.findings[0].message


@pytest.mark.full
def test_a_death_that_does_not_recur_is_no_disagreement(model_file, tmp_path):
    """A kill from outside leaves the verdict alone. The backend's own crash leaves a doubt."""
    job = Job(twinfer.read_model(model_file), "reference")
    with Checker() as checker:
        killed, crashed = (
            checker.run(replace(job, context=partial(dying_once, tmp_path / cause.name, cause)))
            for cause in (signal.SIGKILL, signal.SIGSEGV)
        )
    assert killed.verdict is Verdict.AGREE
    assert "SIGKILL, Killed; that did not recur" in killed.warnings[0]
    assert (crashed.verdict, crashed.findings[0].nodes) == (Verdict.INCONCLUSIVE, ("second",))
    assert "did not recur" in crashed.findings[0].message


@pytest.mark.full
@pytest.mark.parametrize("words", ["check fuzz:1", "reduce fuzz:1", "fuzz --cases 1"])
def test_a_command_says_that_a_kill_did_not_recur(words, twinfer_command, tmp_path, monkeypatch):
    run = Checker.run

    def kill_first(checker, job, **keywords):
        monkeypatch.setattr(Checker, "run", run)
        killed = partial(killed_once, tmp_path / "mark")
        return run(checker, replace(job, context=killed), **keywords)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Checker, "run", kill_first)
    status, _, err = twinfer_command(*words.split(), "--backend", "reference")
    assert (status, "did not recur" in err) == (0, True)
