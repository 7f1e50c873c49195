"""A device that dies or hangs is a finding, and the checker carries on."""

from dataclasses import replace

import pytest

import twinfer
from support import faults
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
