"""`twinfer tune` and `twinfer bench --profile`."""

import json
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest

import twinfer
from support.checking import Sketch
from support.command_line import save_model
from support.tuning_faults import with_broken
from twinfer import ops
from twinfer_accel.devices import tuning_files
from twinfer_harness.bench.profile import profile
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.isolation import Job
from twinfer_harness.search import tune
from twinfer_harness.verdict import Verdict


def product():
    s = Sketch()
    return s.done(s.add(ops.MatMul(), s.x(9, 20), s.w(20, 12)))


@pytest.mark.full
def test_the_winners_join_what_was_stored(twinfer_command, tmp_path, monkeypatch):
    entry = twinfer.backend("opencl", "emulated").device.entry
    monkeypatch.setenv("TWINFER_TUNING", str(tmp_path))
    path = tmp_path / tuning_files.file_name(entry)
    path.write_text(tuning_files.as_text(entry, {"another shape": (1, 2)}))
    model = save_model(tmp_path / "private name.onnx")
    outcome = twinfer_command("tune", model, "--device", "emulated", "--trials", 2, "--jobs", 1)
    assert outcome.status == 0, outcome.err
    assert "Tuned 3 shapes" in outcome.out
    assert len(tuning_files.schedules_of(entry)) == 4
    assert json.loads(path.read_text())["format_version"] == 1
    assert "private" not in path.read_text()


@pytest.mark.full
@pytest.mark.parametrize("has_second", [True, False])
def test_a_fast_schedule_that_is_wrong_is_dropped(monkeypatch, has_second):
    network = product()
    tuner = tune.Tuner(Job(network, "opencl", "emulated", generate_inputs(network, 0)))
    ((key, search),) = tuner.searches.items()
    wrong, right = search.take(widely=True), search.take(widely=True)
    search.record(wrong, 1.0)
    if has_second:
        search.record(right, 2.0)
    monkeypatch.setattr(tune, "_using", partial(with_broken, wrong))
    outcome = tuner.verify()
    assert outcome.findings
    assert outcome.schedules == ({key: right} if has_second else {})
    assert outcome.verdict is (Verdict.AGREE if has_second else Verdict.DISAGREE)


@pytest.mark.parametrize(
    ("setting", "device", "cause"), [("off", "emulated", "is 'off'"), ("kept", "cpu", "is a CPU")]
)
def test_tuning_that_cannot_help_is_refused(
    twinfer_command,
    tmp_path,
    monkeypatch,
    setting,
    device,
    cause,
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TWINFER_TUNING", setting)
    outcome = twinfer_command("tune", save_model(tmp_path / "m.onnx"), "--device", device)
    assert outcome.status == 2
    assert cause in outcome.err


def test_a_profile_counts_each_term_and_byte(device):
    network, backend = product(), twinfer.backend("opencl", device)
    model = twinfer.load(network, backend).compiled
    (line,) = profile(backend.device, model, generate_inputs(network, 0))
    assert line.operations == 2 * 9 * 20 * 12
    assert line.bytes == 4 * (9 * 20 + 20 * 12 + 9 * 12)
    assert line.seconds > 0


@pytest.mark.full
def test_the_profile_has_a_line_for_each_kernel(twinfer_command, tmp_path, device):
    model = save_model(tmp_path / "m.onnx")
    outcome = twinfer_command("bench", model, "--profile", "--device", device)
    assert outcome.status == 0, outcome.err
    _, peaks, _, *lines = outcome.out.splitlines()
    assert peaks.startswith("Measured peaks")
    assert [line.split()[-1] for line in lines] == ["first.out", "second.out", "third.out"]
    assert twinfer_command("bench", model, "--profile", "--backend", "reference").status == 2


def test_the_present_schedules_are_timed_though_their_batch_fails(monkeypatch):
    network, tried = product(), []

    class FailingAtFirst(nullcontext):
        def __enter__(self):
            return self

        def start(self, task, subject, schedules):
            self.schedules, self.has_turn = schedules, False

        def send(self, message):
            self.has_turn = True

        def receive(self):
            if not self.has_turn:
                return "compiled"
            tried.append(self.schedules)
            if len(tried) <= 2:
                raise twinfer.DeviceError("lost")
            return dict.fromkeys(self.schedules.items(), 1 / len(tried))

        close = mock.Mock()

    monkeypatch.setattr(tune, "Child", FailingAtFirst)
    tuner = tune.Tuner(Job(network, "opencl", "emulated", generate_inputs(network, 0)))
    tuner.measure(trials=6, jobs=2)
    (search,) = tuner.searches.values()
    assert (len(tried), len(search.seconds), search.best) == (7, 5, search.present)
