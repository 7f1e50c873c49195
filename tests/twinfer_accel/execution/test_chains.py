"""Small steps that share a launch."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from support.gpu_bench import Bench
from twinfer import ops
from twinfer.compiler.options import options_for
from twinfer_accel.execution import chains, grid
from twinfer_accel.kernels.code import Kernel
from twinfer_accel.kernels.gpu.hopper import chain
from twinfer_accel.kernels.gpu.teams import Team
from twinfer_harness.diffs.check import check
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.verdict import Verdict


@pytest.fixture
def backend(gpu_device, monkeypatch):
    bench = Bench(twinfer.backend("opencl", gpu_device), monkeypatch).with_chains()
    return bench.picking(0, lambda x: isinstance(x, Team) and x.members * x.rows == 128).backend


@pytest.fixture
def tables(monkeypatch):
    """The levels of the steps in each launch that has several."""
    found, take = [], chains._ChainLaunch.take

    def noting(launch, steps):
        if len(steps) > 1:
            found.append([step.level for step in steps])
        take(launch, steps)

    monkeypatch.setattr(chains._ChainLaunch, "take", noting)
    return found


def rotations(count, softmax=False):
    """In each, two steps write one half of a tensor each, and a third reads both."""
    s = Sketch()
    x = s.x(20, 64)
    for _ in range(count):
        first, second = (s.add(ops.Slice((0, at), (1, 1), (20, 32)), x) for at in (0, 32))
        joined = s.add(ops.Concat(1), s.f("neg", second), first)
        x = s.f("mul", s.add(ops.Slice((0, 63), (1, -1), (20, 64)), joined), s.w(64))
        if softmax:
            x = s.add(ops.Softmax(1), x)
    return s.done(x)


@pytest.mark.full
def test_every_way_to_run_a_chain_agrees(backend, tables):
    result = assert_agrees(rotations(2, softmax=True), backend)
    assert {"replayed", "resident"} <= set(result.runs)
    assert [1, 1, 2, 3, 4, 4, 5, 6] in tables


@pytest.mark.full
def test_members_store_half_precision(backend, tables):
    assert_agrees(rotations(2, softmax=True), backend, options=options_for([backend], "float16"))
    assert tables


def test_a_replay_is_one_launch_for_each_table(backend, monkeypatch):
    monkeypatch.setattr(chains, "_fit", lambda steps: len(steps) <= 5)
    network, launches, enqueue = rotations(3), [], grid.Launchable.enqueue
    monkeypatch.setattr(grid.Launchable, "enqueue", lambda x: (launches.append(x), enqueue(x)))
    model, inputs = twinfer.load(network, backend), generate_inputs(network, 0)
    (expected,) = twinfer.load(network, "reference").run(inputs).values()
    for count in 9, 9, 2, 2:
        launches.clear()
        np.testing.assert_array_equal(*model.run(inputs).values(), expected)
        assert len(launches) == count


def test_steps_out_of_order_are_caught(backend, monkeypatch):
    take = chains._ChainLaunch.take
    monkeypatch.setattr(chains._ChainLaunch, "take", lambda launch, x: take(launch, x[::-1]))
    result = check(rotations(3), backend)
    assert result.verdict is Verdict.DISAGREE
    assert "replayed" in result.findings[0].message


@pytest.mark.full
def test_a_fault_in_the_chain_is_found_at_its_step(backend, monkeypatch):
    monkeypatch.setattr(chain, "_CASE", chain._CASE.replace("first + number", "number"))
    result = check(rotations(3), backend)
    assert result.verdict is Verdict.DISAGREE
    assert result.findings[0].tensor in ("slice#1", "neg#1")
    assert "replayed" not in result.findings[0].message


def test_steps_with_much_arithmetic_keep_their_own_launches(backend):
    kernels = [Kernel("", f"({n})", (), (), 128, 128, 0) for n in range(8)]
    target = backend.device.target
    assert len(chains.chains_of(kernels, [1e5] * 8, target)) == 8
    assert not chains.chains_of(kernels, [1e6] * 8, target)


def test_large_steps_keep_their_own_launches(backend, monkeypatch, tables):
    monkeypatch.setattr("twinfer_accel.kernels.gpu.schedule._SHORT", 1)
    assert_agrees(rotations(2), backend)
    assert not tables
