"""`check` reaches every way to run a model. Each fault here spares the step-by-step run."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops
from twinfer.runtime import runner
from twinfer.runtime.execution import Recording
from twinfer_accel.execution import building, workload
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

SHAPE = (128, 256)
"""Large enough for a CPU to work in the caller's arrays."""


def network():
    """The concat is a view in the plain plan, and a kernel where it fills the caller's memory."""
    s = Sketch()
    x = s.input("x", SHAPE)
    total = s.add(ops.Softmax(1), x, name="inner", node="inner")
    s.output(s.add(ops.Concat(0), s.f("neg", total), s.f("abs", x), node="join"), "y")
    return s.build()


@pytest.fixture
def first_finding(device):
    def run():
        result = check(network(), twinfer.backend("opencl", device))
        assert result.verdict is Verdict.DISAGREE
        return result.findings[0]

    return run


def around_replays(monkeypatch, change):
    """`change(run, inputs, outputs)` stands in for each replay."""
    run = Recording.run

    def changed(recording, inputs, outputs):
        change(lambda *arrays: run(recording, *arrays), inputs, outputs)
        return True

    monkeypatch.setattr(Recording, "run", changed)


def test_a_sound_backend_is_judged_in_every_way(device):
    result = check(network(), twinfer.backend("opencl", device))
    assert result.verdict is Verdict.AGREE
    assert {"stepwise", "replayed", "resident"} <= set(result.runs)


def test_a_replay_that_launches_nothing(monkeypatch, first_finding):
    around_replays(monkeypatch, lambda run, inputs, outputs: None)
    assert "a replayed run gives other bits" in first_finding().message


def test_a_replay_that_keeps_to_its_first_inputs(monkeypatch, first_finding):
    kept = []

    def stale(run, inputs, outputs):
        kept.append([x.copy() for x in inputs])
        run(kept[0], outputs)

    around_replays(monkeypatch, stale)
    assert "a replayed run gives other bits" in first_finding().message


def test_a_replay_that_skips_one_kernel_is_placed(monkeypatch, first_finding):
    steady = workload.Launch.steady_kernels

    def all_but_one(launch):
        first = launch.workload.group.components[0]
        return [] if isinstance(first.op, ops.Softmax) else steady(launch)

    monkeypatch.setattr(workload.Launch, "steady_kernels", all_but_one)
    finding = first_finding()
    assert finding.nodes[0] == "inner"
    assert finding.message.endswith("they start at this step")


def test_a_replay_that_zeroes_the_callers_input(monkeypatch, first_finding):
    around_replays(monkeypatch, lambda run, xs, ys: (run(xs, ys), [x.fill(0) for x in xs]))
    finding = first_finding()
    assert finding.tensor == "x"
    assert "bytes within the caller's input" in finding.message


@pytest.mark.parametrize(("side", "name"), [(0, "x"), (1, "y")])
def test_a_replay_that_writes_beside_an_array(side, name, monkeypatch, first_finding):
    def overrun(run, *arrays):
        run(*arrays)
        for array in arrays[side]:
            np.lib.stride_tricks.as_strided(array, (array.size + 1,), (4,))[-1] = 0

    around_replays(monkeypatch, overrun)
    finding = first_finding()
    assert finding.tensor == name
    assert "4 bytes beside the caller's" in finding.message


def test_a_replay_that_writes_to_the_previous_result(monkeypatch, first_finding):
    earlier = []

    def late(run, inputs, outputs):
        run(inputs, outputs)
        for array in earlier:
            array.fill(0)
        earlier[:] = outputs

    around_replays(monkeypatch, late)
    assert "an earlier run's output" in first_finding().message


def test_a_kernel_that_only_the_resident_plan_has(monkeypatch, first_finding):
    generate = building.generate

    def all_but_the_last_copy(group, target):
        parts = list(generate(group, target))
        return parts[:-1] if isinstance(group.components[0].op, ops.Concat) else parts

    monkeypatch.setattr(building, "generate", all_but_the_last_copy)
    finding = first_finding()
    assert finding.nodes == ("join",)
    assert finding.message.startswith("in a resident run")


def test_imported_arrays_that_are_never_written(monkeypatch, first_finding):
    adopt = runner._import_for_run
    monkeypatch.setattr(runner, "_import_for_run", lambda to, x, *rest: adopt(to, x.copy(), *rest))
    assert "zero-copy" in first_finding().message
