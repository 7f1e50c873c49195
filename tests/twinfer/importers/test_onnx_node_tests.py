"""The official node tests on the reference: each case passes or is cleanly refused."""

import pytest

from twinfer.importers.from_onnx.reader import LOWERINGS
from twinfer_harness.conformance import node_tests
from twinfer_harness.conformance.node_tests import Outcome

pytestmark = pytest.mark.full


def test_only_training_an_old_scan_and_one_disputed_average_are_refused():
    cases = list(filter(node_tests.is_selected, node_tests.node_tests().values()))
    results = node_tests.run_cases(cases, "reference")
    assert node_tests.conforms(results), node_tests.summary("reference", results)
    for result in results:
        if result.outcome is Outcome.REFUSED:
            causes = "in training mode", "Scan of opset 8", "overhangs"
            assert any(cause in result.cause for cause in causes), result


def test_no_case_outside_the_selection_is_answered_wrongly():
    cases = [case for case in node_tests.node_tests().values() if not node_tests.is_selected(case)]
    results = node_tests.run_cases(cases, "reference")
    assert [result for result in results if result.outcome is Outcome.WRONG] == []


@pytest.mark.parametrize("name", node_tests.INEXACT_CASES)
def test_a_case_listed_as_inexact_fails_the_exact_result(name, monkeypatch):
    monkeypatch.setattr(node_tests, "INEXACT_CASES", {})
    result = node_tests.run_case(node_tests.node_tests()[name], ["reference"])
    assert "Not equal to tolerance" in result.cause


@pytest.mark.parametrize("name", node_tests.INEXACT_CASES)
def test_a_case_listed_as_inexact_is_held_to_the_exact_result(name, monkeypatch):
    case = node_tests.node_tests()[name]
    assert node_tests.run_case(case, ["reference"]).outcome is Outcome.EXACT
    kind = "DFT" if "dft" in name else "Softmax"
    monkeypatch.setitem(
        LOWERINGS, kind, lambda *given, right=LOWERINGS[kind]: right(*given) * 1.002
    )
    assert node_tests.run_case(case, ["reference"]).outcome is Outcome.WRONG
