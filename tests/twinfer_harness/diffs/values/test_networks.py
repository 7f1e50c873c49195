"""Whole networks, cut into pieces as a backend might."""

import numpy as np
import pytest

from support.models import FLOAT_MODELS, model_source
from support.random_graphs import random_inputs, random_network
from support.recurrent import recurrent
from twinfer.compiler.passes import run_passes
from twinfer.compiler.passes.half_weights import round_weights_to_half
from twinfer.graph import ops
from twinfer.graph.network import Derivation
from twinfer.importers import read_model
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.verdict import Verdict

FILLS = {"noise": lambda x: x, "constant": lambda x: np.full_like(x, 0.3), "zero": np.zeros_like}


def fused(network):
    """What is stored when elementwise nodes join the step of their operand."""
    return {
        name
        for name in network.producers
        if name in network.outputs.values()
        or not all(isinstance(n.op, ops.Elementwise | ops.BatchNorm) for n in network.readers[name])
        or len(network.readers[name]) > 1
    }


def check_random_network(judge_steps, device, seed):
    network = random_network(seed)
    for fill in FILLS.values():
        inputs = {name: fill(x) for name, x in random_inputs(network, seed).items()}
        values = device.run(network, inputs)
        for stored in (network.producers, fused(network), ()):
            found = judge_steps(network, inputs, values, stored)
            assert [j for j in found if j.verdict is Verdict.DISAGREE] == []


@pytest.mark.parametrize("seed", range(3))
def test_random_networks_raise_no_alarm(judge_steps, device, seed):
    check_random_network(judge_steps, device, seed)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(3, 40))
def test_more_random_networks_raise_no_alarm(judge_steps, device, seed):
    check_random_network(judge_steps, device, seed)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 40))]
)
def test_random_networks_in_half_raise_no_alarm(device, seed):
    original = random_network(seed)
    network, rounded = round_weights_to_half(run_passes(original))
    inputs = random_inputs(original, seed)
    judge, values = ValueJudge(original, inputs), {**network.constants, **inputs}
    for node in network.nodes:
        with np.errstate(all="ignore"):
            results = device.compute(node.op, [values[name] for name in node.inputs])
        stored = [y.astype(np.float16) if y.dtype == np.float32 else y for y in results]
        values.update((n, s.astype(y.dtype)) for n, s, y in zip(node.outputs, stored, results))
        derivations = list(map(network.derivation, node.outputs))
        declared = [derivations[0].source] if rounded.intersection(node.inputs) else []
        for judgement in judge.step(list(zip(derivations, stored)), declared):
            assert judgement.verdict is not Verdict.DISAGREE, judgement


@pytest.mark.parametrize(("gain", "verdict"), [(1, Verdict.AGREE), (1.01, Verdict.DISAGREE)])
def test_a_loop_may_carry_more_bits_than_it_stores(gain, verdict):
    model, inputs = recurrent("RNN", 20, 2, 16)
    network = read_model(model)
    loop = next(node for node in network.nodes if isinstance(node.op, ops.Recur))
    values = evaluate_network(network, inputs)
    judge = ValueJudge(network, inputs)
    judge.step([(Derivation(loop.inputs[0]), values[loop.inputs[0]])])
    (judgement,) = judge.step([(Derivation(loop.output), np.float16(gain * values[loop.output]))])
    assert judgement.verdict is verdict


@pytest.mark.full
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_real_models_are_conclusive(judge_steps, name):
    network = read_model(model_source(name), shapes=FLOAT_MODELS[name])
    inputs = random_inputs(network, 0)
    found = judge_steps(network, inputs, evaluate_network(network, inputs), fused(network))
    assert [j for j in found if j.verdict is not Verdict.AGREE] == []
