"""No walk recurses along a graph. `benchmarks/test_scaling.py` shows that none is quadratic."""

import inspect
import sys

import numpy as np
import pytest

import twinfer
from support.long_graphs import GRAPHS, SHAPE, counting_chain, nested_joins, open_fan
from support.operands import noise
from twinfer.numpy_backend.backend import NumpyWorkload
from twinfer_harness.diffs import trace
from twinfer_harness.diffs.check import check
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.verdict import Verdict

FRAMES = 150
"""Several times fewer than the graphs have nodes."""


@pytest.fixture
def shallow_stack():
    usual = sys.getrecursionlimit()
    yield lambda: sys.setrecursionlimit(len(inspect.stack(0)) + FRAMES)
    sys.setrecursionlimit(usual)


@pytest.mark.full
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_long_graph_is_checked_on_a_shallow_stack(graph, main_device, shallow_stack):
    backend = twinfer.backend("opencl", device=main_device)
    check(twinfer.read_model(graph(4)), backend)  # Imports nest deeply.
    shallow_stack()
    assert check(twinfer.read_model(graph(450)), backend).verdict is Verdict.AGREE


@pytest.mark.parametrize(("step", "verdict"), [(0.001, Verdict.AGREE), (0.00101, Verdict.DISAGREE)])
def test_a_term_added_node_by_node_rounds_alike_each_time(step, verdict):
    network = twinfer.read_model(counting_chain(50))
    x = y = noise(*SHAPE)
    for _ in range(50):
        y = y + np.float32(step)
    assert ValueJudge(network, {"x": x}).returned("t49", y).verdict is verdict


@pytest.mark.parametrize("victim", [0, -1], ids=["overwritten later", "left to the end"])
def test_a_stray_write_between_sweeps_is_found_and_blamed(victim, monkeypatch):
    run = NumpyWorkload._run

    def faulty(self, descriptor, stream):
        run(self, descriptor, stream)
        if self.group.components[0].id == 2:
            arena = descriptor.outputs[0].get_tensor().kernel_access().buffer.data
            arena[offsets[victim]] ^= 1

    network, backend = twinfer.read_model(open_fan(8)), twinfer.backend("reference")
    places = twinfer.load(network, backend).compiled.plan.placements
    offsets = [places["t4"].offset, places["t0"].offset]
    monkeypatch.setattr(trace, "_MOST_SWEEPS", 1)
    monkeypatch.setattr(NumpyWorkload, "_run", faulty)
    finding = check(network, backend).findings[0]
    assert finding.nodes == ("t2",)
    assert finding.message.startswith("the step wrote 1 bytes outside its outputs")


def test_windows_nest_only_so_deep(shallow_stack):
    network = twinfer.read_model(nested_joins(400))
    backend = twinfer.backend("reference")
    shallow_stack()
    assert check(network, backend).verdict is Verdict.AGREE
