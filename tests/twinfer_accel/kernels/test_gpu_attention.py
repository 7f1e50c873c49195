"""Attention as one kernel on tensor cores."""

import numpy as np
import pytest

import twinfer
from support import warps
from support.checking import Sketch, assert_agrees
from support.gpu_bench import Bench
from twinfer import ops
from twinfer.compiler.options import PRECISIONS, options_for
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer_accel.devices import probe
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.attention import long
from twinfer_accel.kernels.gpu.hopper import fragments
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

FEATURES = frozenset({*ptx.DEFINITIONS, fragments.FEATURE})
LOWEST = np.finfo(np.float32).min


@pytest.fixture
def bench(gpu_device, monkeypatch):
    return Bench(twinfer.backend("opencl", gpu_device), monkeypatch).with_ptx(
        FEATURES, local_bytes=48 * 1024
    )


def heads(s, name, tokens, depth, order=(0, 2, 1, 3)):
    """Two heads of a computed tensor, which is therefore stored as half."""
    x = s.add(ops.CumSum(0), s.input(name, (1, tokens, 2 * depth), "float32"))
    return s.add(ops.Transpose(order), s.add(ops.Reshape((1, tokens, 2, depth)), x))


def attending(queries=19, keys=21, depth=8, columns=24, mask=None, is_output=False):
    s = Sketch()
    q, k = heads(s, "q", queries, depth), heads(s, "k", keys, depth, (0, 2, 3, 1))
    scores = s.f("mul", s.add(ops.MatMul(), q, k), s.constant(np.float32(0.7)))
    if mask is not None:
        scores = s.f("add", scores, s.constant(np.float32(mask)))
    mixed = s.add(ops.MatMul(), s.add(ops.Softmax(3), scores), heads(s, "v", keys, columns))
    return s.done(mixed if is_output else s.add(ops.CumSum(0), mixed))


def in_half(bench):
    return {"options": options_for([bench.backend], "float16")}


def is_fused(plan):
    return any("Softmax" in x.label and x.label.count("MatMul") == 2 for x in plan.steps)


def planned(bench, network, precision="float16"):
    options = options_for([bench.backend], precision)
    return make_plan(optimize(network, [bench.backend], options=options), builds=False)


def test_only_attention_between_halves_is_fused(bench):
    assert is_fused(planned(bench, attending()))
    assert not is_fused(planned(bench, attending(), "float32"))
    assert not is_fused(planned(bench, attending(is_output=True)))
    assert not is_fused(planned(bench, attending(depth=12)))
    assert not is_fused(planned(bench.portable(), attending()))


def test_very_many_scores_are_never_stored(bench, monkeypatch):
    monkeypatch.setattr(long, "STORED_SCORES", 0)
    for precision in PRECISIONS:
        for network in attending(), attending(is_output=True), attending(depth=12):
            assert is_fused(planned(bench, network, precision))


@pytest.mark.full
@pytest.mark.parametrize(("depth", "takes_tensor_cores"), [(8, True), (12, False)])
def test_very_many_scores_take_tensor_cores_if_they_can(
    bench, monkeypatch, depth, takes_tensor_cores
):
    monkeypatch.setattr(long, "STORED_SCORES", 0)
    bench.picking(0)
    assert is_fused(assert_agrees(attending(depth=depth), bench.backend, **in_half(bench)).plan)
    assert ("attention" in bench.kinds()) == takes_tensor_cores


@pytest.mark.full
@pytest.mark.parametrize(
    ("network", "block"),
    [
        (attending(keys=37, mask=np.where(np.arange(37) < 18, -np.inf, 0)), (1, 16, 1)),
        (attending(keys=28, depth=24, columns=8, mask=LOWEST * (1 - np.tri(19, 28))), (2, 32, 1)),
        (attending(queries=70, keys=43, depth=72, columns=72), (4, 32, 4)),
    ],
    ids=["a masked first block", "causal", "on warpgroups"],
)
def test_attention_agrees(bench, network, block):
    bench.picking(0, lambda schedule: schedule == block)
    assert is_fused(assert_agrees(network, bench.backend, **in_half(bench)).plan)
    assert block in bench.chosen


@pytest.mark.full
def test_the_trial_of_fragments_wants_the_right_values():
    context = twinfer.backend("opencl", "emulated").device.context
    source = fragments.TRIAL.replace("__local uint4 lines", "__local uint4 lane_values[128], lines")
    for real, spelled in warps.SWAPS.items():
        source = source.replace(real, spelled)
    assert probe.gives(context, source, 128, *fragments.trial_values())
    assert not probe.gives(
        context, source.replace("0, 128", "0, 256"), 128, *fragments.trial_values()
    )


def test_erf_keeps_its_bound(bench):
    s, sizes = (
        Sketch(),
        np.r_[0, np.logspace(-37, 38, 255), np.linspace(0, 4.5, 4094), np.inf, np.nan],
    )
    x = np.float32([sizes, -sizes])
    network = s.done(s.f("erf", s.input("x", x.shape, "float32")))
    assert_agrees(network, bench.backend, {"x": x})


def small_inputs():
    random = np.random.default_rng(0)
    return {name: random.standard_normal((1, 16, 16), np.float32) for name in "qkv"}


@pytest.mark.full
def test_infinities_and_nans_reach_the_results_that_they_should(bench):
    inputs = small_inputs()
    inputs["v"][0, 3, 2], inputs["v"][0, 5, 9], inputs["q"][0, 7, 1] = np.inf, np.nan, np.nan
    result = assert_agrees(attending(16, 16, 8, 8), bench.backend, inputs, **in_half(bench))
    assert is_fused(result.plan)


@pytest.mark.full
def test_weights_that_are_rounded_to_half_are_caught(bench, monkeypatch):
    line = Code.line
    monkeypatch.setattr(
        Code,
        "line",
        lambda code, x: ("(lows[" in x and "multiply" in x) or "sums, lows[" in x or line(code, x),
    )
    result = check(attending(16, 16, 8, 8), bench.backend, small_inputs(), **in_half(bench))
    assert result.verdict is Verdict.DISAGREE
