"""The self-test: its faults take hold, its truth is its own, and its score is strict."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from twinfer.backends.plan import StepKind
from twinfer_accel.backend import OpenCLBackend
from twinfer_harness.isolation import Checker
from twinfer_harness.results.result import StepRecord
from twinfer_harness.selftest.faults import FAULTS
from twinfer_harness.selftest.planting import Devices, Planter, PlantingError
from twinfer_harness.selftest.score import Score
from twinfer_harness.selftest.sites import sites_of
from twinfer_harness.selftest.trials import Subject, Trial, TrialResult, choose_trials, run_trials
from twinfer_harness.selftest.witness import check_and_witness
from twinfer_harness.verdict import Verdict

EVERYWHERE = 1000


def test_every_kind_has_a_place_and_the_seed_chooses_it(main_device):
    faults = [fault for fault in FAULTS.values() if fault.devices is Devices.CHOSEN]
    trials = choose_trials(faults, main_device, seed=0)
    assert len({trial.fault for trial in trials}) == len(faults) >= 40
    assert len(set(trials)) == len(trials)
    assert trials == choose_trials(faults, main_device, seed=0)


@pytest.mark.full
def test_a_kernel_fault_takes_hold_wherever_a_seed_may_put_it(main_device, monkeypatch):
    trials = choose_trials(FAULTS.values(), main_device, seed=0, places=EVERYWHERE)
    sites = {x: sites_of(x.job.network, x.device) for x in {trial.subject for trial in trials}}
    monkeypatch.setattr(OpenCLBackend, "create_workloads", lambda backend, groups: [*groups])
    held = {}
    for trial in trials:
        site = sites[trial.subject][trial.position]
        with Planter(site) as planter:
            planter.change_kernel = Mock(wraps=planter.change_kernel)
            FAULTS[trial.fault].plant(planter)
            if planter.change_kernel.called:
                site.backend.create_workloads([site.step.group])
                held[trial] = planter.is_confirmed
    assert len(held) > 400
    assert [trial for trial in held if not held[trial]] == []


def test_faults_of_several_families_are_caught_at_their_steps(main_device):
    is_seen_by_allclose = {
        "channel_tail_dropped": True,
        "scale_with_four_digits": False,
        "launched_in_the_first_run_only": True,
        "kernel_on_a_mapped_tensor": False,
        "upload_in_another_layout": True,
        "offset_misaligned": False,
        "batch_norm_folded_without_epsilon": False,
    }
    trials = choose_trials(map(FAULTS.get, is_seen_by_allclose), main_device, 0, EVERYWHERE)
    chosen = {trial.fault: trial for trial in trials if trial.subject.name == "branches"}
    outcomes = list(run_trials(list(chosen.values())))
    assert all(outcome.has_effect and outcome.is_named for outcome in outcomes)
    assert {o.trial.fault: o.fails_allclose[0] for o in outcomes} == is_seen_by_allclose


def test_a_fault_that_takes_no_hold_is_an_error(main_device):
    subject = Subject("branches", main_device, 0)
    trial = Trial("other_rounding_rule", subject, position=1)
    with Checker() as checker, pytest.raises(PlantingError, match="did not take hold"):
        check_and_witness(checker, replace(subject.job, context=trial.planted))


def test_a_broken_patch_is_not_taken_for_a_catch(main_device):
    job = Subject("branches", main_device, 0).job
    broken = replace(FAULTS["never_launched"], plant=lambda planter: planter.change_launch(len))
    site = sites_of(job.network, main_device)[1]
    with pytest.raises(PlantingError, match="TypeError"):
        replace(job, context=lambda: broken.planted(site)).run()


def step(name):
    return StepRecord(StepKind.KERNEL, "Conv", (name,), (name,), "")


TRIAL = Trial("bias_dropped", Subject("mobile", None, 0), 1)
NAMED = TrialResult(TRIAL, step("a"), True, Verdict.DISAGREE, step("a"), "", (False, True))
ASTRAY = replace(NAMED, named=step("b"), message="it differs")
MISSED = replace(NAMED, verdict=Verdict.INCONCLUSIVE)
IDLE = replace(NAMED, has_effect=False, verdict=Verdict.AGREE, named=None)


@pytest.mark.parametrize(
    ("missed", "astray", "passes"), [(2, 3, True), (3, 0, False), (0, 5, True), (2, 4, False)]
)
def test_the_targets(missed, astray, passes):
    outcomes = [MISSED] * missed + [ASTRAY] * astray + [NAMED] * (100 - missed - astray)
    assert Score([*outcomes, *[IDLE] * 50]).passes is passes


def test_nothing_counted_is_no_pass():
    assert not Score([IDLE]).passes


def test_the_score_lists_all_that_fell_short():
    score = Score([NAMED, NAMED, ASTRAY, MISSED, IDLE])
    rates = "3 (75.0%)", "2 (50.0%)", "0 (0.0%)", "4 (100.0%)"
    assert list(score.rows()) == [("packing", 1, 4, *rates), ("all", 1, 4, *rates)]
    assert list(score.remarks()) == [
        "wrong step: bias_dropped in mobile at Conv 'a'; named Conv 'b': it differs",
        "missed: bias_dropped in mobile at Conv 'a'; the verdict was inconclusive",
        "no effect: bias_dropped in mobile at Conv 'a'",
    ]


@pytest.mark.full
@pytest.mark.parametrize("family", ["replays", "resident runs", "Winograd"])
def test_each_way_to_run_gets_faults_on_both_devices(family, require_device):
    require_device("emulated")
    faults = [fault for fault in FAULTS.values() if fault.family == family]
    trials = choose_trials(faults, "cpu", 0, EVERYWHERE)
    places = {(trial.fault, trial.subject.device) for trial in trials}
    assert places == {(fault.name, device) for fault in faults for device in ("cpu", "emulated")}


@pytest.mark.full
def test_the_quick_self_test_passes(twinfer_command, main_device, require_device):
    require_device("emulated")
    outcome = twinfer_command("selftest", "--quick", "--device", main_device)
    assert outcome.status == 0, outcome
    assert f"Planted {len(FAULTS)} faults of {len(FAULTS)} kinds" in outcome.out
