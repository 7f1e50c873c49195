"""The official node tests on the reference: each case passes or is cleanly refused."""

import pytest

from twinfer_harness import conformance
from twinfer_harness.conformance import Outcome

pytestmark = pytest.mark.full


def test_only_training_and_one_disputed_average_are_refused():
    cases = list(filter(conformance.is_selected, conformance.node_tests().values()))
    results = conformance.run_cases(cases, "reference")
    assert conformance.conforms(results), conformance.summary("reference", results)
    for result in results:
        if result.outcome is Outcome.REFUSED:
            assert "in training mode" in result.cause or "overhangs" in result.cause, result


def test_no_case_outside_the_selection_is_answered_wrongly():
    cases = [
        case for case in conformance.node_tests().values() if not conformance.is_selected(case)
    ]
    results = conformance.run_cases(cases, "reference")
    assert [result for result in results if result.outcome is Outcome.WRONG] == []
