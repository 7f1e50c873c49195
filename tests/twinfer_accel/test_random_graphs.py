"""Properties over graphs with branches, views and several outputs."""

import pytest

import twinfer
from support.random_graphs import random_inputs, random_network
from twinfer import CompiledModel, ConstantMemoryStrategy, Options
from twinfer.compiler.passes import PASSES
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict


def seeds(quick, full):
    return [*range(quick), *(pytest.param(s, marks=pytest.mark.full) for s in range(quick, full))]


def assert_within_bounds(seed, backend, options=None):
    """A random graph may cancel to zero, which is inconclusive but no fault."""
    network = random_network(seed)
    result = check(network, backend, random_inputs(network, seed), options=options)
    assert result.verdict is not Verdict.DISAGREE, (result.findings[:3], str(network))
    doubted = {step for step, each in result.judgements if each.verdict is not Verdict.AGREE}
    assert len(doubted) <= 1 < len(result.judgements)


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_memory_reuse_and_views_change_no_bit(seed, backend):
    assert_within_bounds(seed, backend)
    network = random_network(seed)
    inputs = random_inputs(network, seed)
    usual = CompiledModel(network, [backend], Options()).run(inputs)
    without_reuse = CompiledModel(
        network, [backend], Options(in_place=False), ConstantMemoryStrategy()
    )
    without_views = CompiledModel(network, [backend], Options(sub_tensors=False))
    for model in without_reuse, without_views:
        for name, array in model.run(inputs).items():
            assert array.tobytes() == usual[name].tobytes(), name


@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize(
    "options", [Options(fusion=False), Options(passes=())], ids=["unfused", "plain"]
)
def test_within_bounds_without_fusion_or_passes(seed, options, backend):
    assert_within_bounds(seed, backend, options)


@pytest.mark.full
@pytest.mark.parametrize("name", PASSES)
def test_within_bounds_with_each_pass_alone_and_left_out(name, backend):
    for seed in range(3):
        assert_within_bounds(seed, backend, Options(passes=[name]))
        assert_within_bounds(seed, backend, Options(passes=PASSES.keys() - {name}))


@pytest.mark.parametrize("seed", seeds(1, 8))
def test_kernels_honour_padding(seed, backend):
    backend.padding = lambda group: dict.fromkeys(group.outputs, twinfer.Padding(1, 2, 0, 3))
    assert_within_bounds(seed, backend)
