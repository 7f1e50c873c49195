"""The fuzzer's mildest networks, small and in float32, and what a rewrite of one must keep."""

import numpy as np

from twinfer.numpy_backend.operators import evaluate, evaluate_network
from twinfer_harness.search.fuzz.generator import Generator
from twinfer_harness.search.fuzz.random_network import Style


def random_network(seed, nodes=20, *, continuous=False):
    """A network of at least `nodes` nodes."""
    return Generator(seed, Style(continuous=continuous)).generate(nodes)


def random_inputs(network, seed):
    rng = np.random.default_rng(seed)
    types = {name: network.types[name] for name in network.inputs}
    return {name: np.asarray(rng.standard_normal(t.shape), t.dtype) for name, t in types.items()}


def assert_faithful(original, rewritten, *, exact=True):
    """On random inputs, every tensor and output of `rewritten` is what it claims to be."""
    assert rewritten.inputs == original.inputs
    assert list(rewritten.outputs) == list(original.outputs)
    assert not rewritten.derivations.keys() & rewritten.types.keys() & original.types.keys()
    for node in rewritten.nodes:
        results = node.op.result_types([rewritten.types[name] for name in node.inputs])
        assert results == tuple(rewritten.types[name] for name in node.outputs)
    inputs = random_inputs(original, 0)
    expected, actual = evaluate_network(original, inputs), evaluate_network(rewritten, inputs)
    pairs = [(name, expected[original.outputs[y]]) for y, name in rewritten.outputs.items()]
    for name in rewritten.producers:
        value = expected[rewritten.derivation(name).source]
        for move in rewritten.derivation(name).moves:
            (value,) = evaluate(move, [value])
        pairs.append((name, value))
    for name, value in pairs:
        assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
        if exact:
            assert actual[name].tobytes() == value.tobytes(), name
        else:
            assert np.abs(actual[name] - value).max() <= 1e-4 * max(1, np.abs(value).max()), name
