"""Inputs that have no result end a check with the error, whatever the backend makes of them."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops
from twinfer_accel.execution.status import Status
from twinfer_accel.kernels import checks
from twinfer_harness.cli.terminal import complain
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict


def lookup():
    s = Sketch()
    return s.done(s.add(ops.Gather(0), s.w(10, 4), s.input("ids", (2,), "int64"), node="lookup"))


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_bad_index_is_bad_input(main_device, monkeypatch, is_silent):
    if is_silent:
        monkeypatch.setattr(Status, "require_clear", lambda status: None)
    backend = twinfer.backend("opencl", main_device)
    with pytest.raises(twinfer.OperandError, match="node 'lookup': the index 50") as caught:
        check(lookup(), backend, {"ids": np.array([3, 50])})
    assert complain(caught.value) == 2


def test_refusing_a_good_index_disagrees(main_device, monkeypatch):
    check_index = checks.check_index
    monkeypatch.setattr(
        "twinfer_accel.kernels.movement.check_index",
        lambda code, component, index, extent: check_index(code, component, index, extent - 1),
    )
    result = check(lookup(), twinfer.backend("opencl", main_device), {"ids": np.array([3, 9])})
    assert result.verdict is Verdict.DISAGREE
    assert "refuses inputs that have a result" in result.findings[0].message


def products(gain):
    s = Sketch()
    weights = s.constant(np.full((2, 2), gain, np.float32))
    inner = s.add(ops.MatMul(), s.input("x", (2, 2)), weights, name="inner")
    return s.done(s.add(ops.MatMul(), s.add(ops.MatMul(), inner, weights), s.w(2, 2)))


def check_at_half(network, backend, value):
    inputs = {"x": np.full((2, 2), value, np.float32)}
    return check(network, backend, inputs, options=twinfer.Options(precision="float16"))


def test_an_overflow_of_half_is_one_finding(backend):
    result = check_at_half(products(900), backend, 1)
    assert "overflows half precision" in result.findings[0].message
    assert sum("overflows half" in finding.message for finding in result.findings) == 1


def test_an_overflow_on_the_drawn_inputs_alone_is_no_finding(backend):
    assert check_at_half(products(900), backend, 2**-10).verdict is Verdict.AGREE


def test_an_overflow_that_is_none_disagrees(main_device, monkeypatch):
    monkeypatch.setattr(checks, "_HALF_OVERFLOW", 100.0)
    result = check_at_half(products(900), twinfer.backend("opencl", main_device), 2**-10)
    assert "the reference has none" in result.findings[0].message
