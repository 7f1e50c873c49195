"""The conformance run tells passes, refusals and wrong answers apart."""

import numpy as np
import pytest
import typer
from onnx import TensorProto, helper
from onnx.backend.test.case import test_case

from support.onnx_models import single_node
from support.operands import Input, floats
from twinfer.importers.from_onnx.reader import LOWERINGS
from twinfer_harness.conformance import node_tests
from twinfer_harness.conformance.node_tests import Outcome

X = floats(1, -2)


def node_test(kind, expected, given=X, output_type=TensorProto.FLOAT):
    model, _ = single_node(kind, Input(X))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y0", output_type, [2]))
    data_sets = [([given], [expected])]
    return test_case.TestCase(
        f"test_{kind}", kind, None, None, model, data_sets, "node", 1e-3, 1e-7
    )


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        (node_test("Neg", -X), Outcome.PASSED),
        (node_test("Det", X), Outcome.REFUSED),
        (node_test("Neg", X), Outcome.WRONG),
        (node_test("Neg", np.float64(-X)), Outcome.WRONG),
        (node_test("Neg", -X[None]), Outcome.WRONG),
        (node_test("Neg", -X, given=floats(1)), Outcome.WRONG),
    ],
)
def test_each_outcome(case, outcome):
    assert node_tests.run_case(case, ["reference"]).outcome is outcome


def test_selection_goes_by_operators_and_types():
    assert node_tests.OPERATORS - node_tests.THROUGH_BODIES - LOWERINGS.keys() == {
        "Constant",
        "If",
        "Loop",
        "Scan",
    }
    assert node_tests.is_selected(node_test("Neg", -X))
    assert not node_tests.is_selected(node_test("Det", X))
    assert not node_tests.is_selected(node_test("Neg", -X, output_type=TensorProto.STRING))


@pytest.mark.parametrize(
    ("absolute", "fewest", "status", "counts"),
    [
        (abs(X), 2, 0, "2 passed, 0 refused, 0 wrong"),
        (abs(X), 3, 1, "2 passed, 0 refused, 0 wrong"),
        (X, 1, 1, "1 passed, 0 refused, 1 wrong of 2\n  wrong test_Abs"),
    ],
)
def test_exit_status(monkeypatch, capsys, absolute, fewest, status, counts):
    cases = [node_test("Neg", -X), node_test("Abs", absolute), node_test("Det", X)]
    monkeypatch.setattr(node_tests, "node_tests", lambda: {case.name: case for case in cases})
    monkeypatch.setattr(node_tests, "FEWEST_PASSES", fewest)
    with pytest.raises(typer.Exit) as caught:
        node_tests.main(["reference"])
    assert caught.value.exit_code == status
    assert f"reference: {counts}" in capsys.readouterr().out


@pytest.mark.full
def test_several_processes_give_the_same_results():
    cases = [node_test("Neg", -X), node_test("Det", X)]
    assert node_tests.run_cases(cases, "reference", jobs=2) == node_tests.run_cases(
        cases, "reference"
    )
