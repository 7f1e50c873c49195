"""Whole networks, cut into pieces as a backend might."""

import numpy as np
import pytest

from support.models import FLOAT_MODELS, model_source
from support.random_graphs import random_inputs, random_network
from twinfer.graph import ops
from twinfer.importers import read_model
from twinfer.numpy_backend.operators import evaluate_network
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


@pytest.mark.full
@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_real_models_are_conclusive(judge_steps, name):
    network = read_model(model_source(name), shapes=FLOAT_MODELS[name])
    inputs = random_inputs(network, 0)
    found = judge_steps(network, inputs, evaluate_network(network, inputs), fused(network))
    assert [j for j in found if j.verdict is not Verdict.AGREE] == []
