"""The start of the campaign that `python -m damage` runs in full."""

import sys
from collections import Counter

import pytest

from damage.campaign import FAILED, outcomes
from damage.faults import FAULTS, faulty

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


@pytest.mark.parametrize(
    "numbers", [range(1, 199), pytest.param(range(199, 1200), marks=pytest.mark.full)], ids=str
)
def test_a_damaged_file_gives_a_result_or_a_named_error(numbers):
    found = dict(outcomes(numbers))
    assert {n: outcome for n, outcome in found.items() if outcome.startswith(FAILED)} == {}
    counts = Counter(found.values())
    assert min(counts["ran"], counts["ModelError"]) > len(numbers) / 10


@pytest.mark.full
def test_the_campaign_sees_each_kind_of_failure():
    for (_, outcome), symptom in zip(outcomes(range(len(FAULTS)), faulty), FAULTS, strict=True):
        assert outcome.startswith(FAILED)
        assert symptom in outcome
