"""`pytest --twinfer-backend` on backends that accept few operators or none."""

import subprocess
import sys

import pytest

from support.partial_backends import partial_backends  # noqa: F401
from twinfer_harness.conformance.node_tests import INEXACT_CASES

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("partial_backends")]

FEW = "state_machine or matrix_product or fuzzed or test_matmul_2d or test_constant] or test_relu]"


def suite(folder, *words, chosen=FEW):
    command = [sys.executable, "-m", "pytest", "-q", "--twinfer-fuzz", "2", "-k", chosen, *words]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return ended.returncode, ended.stdout


def test_a_backend_that_refuses_everything_fails(tmp_path):
    status, out = suite(tmp_path, "--twinfer-backend", "nothing", "-n", "1", "--junitxml", "r.xml")
    assert (status, "1 failed" in out, "in 0 of 6 cases" in out) == (1, True, True), out
    assert "nothing was tested" in (tmp_path / "r.xml").read_text()


def test_a_partial_backend_is_judged_and_the_command_keeps_every_option(tmp_path):
    options = "--twinfer-backend tail --twinfer-backend reference --twinfer-device any"
    status, out = suite(tmp_path, *options.split())
    assert (status, "in 4 of 6 cases" in out) == (1, True), out
    assert f"pytest {options} --twinfer-fuzz 2 -k 'test_kernel_family[matrix_product]'" in out
    assert "test_state_machine" not in out


def test_a_node_test_that_is_held_to_the_exact_result_passes(tmp_path):
    chosen = " or ".join(f"{name}]" for name in INEXACT_CASES)
    status, out = suite(tmp_path, "--twinfer-backend", "reference", chosen=chosen)
    assert (status, f"{len(INEXACT_CASES)} passed" in out) == (0, True), out
