import functools

import numpy as np
import pytest

from support.random_graphs import assert_faithful, random_inputs, random_network
from twinfer.compiler.passes import PASSES, ROUNDING_PASSES, run_passes
from twinfer.errors import ArgumentError
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.numpy_backend.operators import evaluate_network

TANH = ops.Elementwise(ops.Function.TANH)
SEEDS = range(50)
cached_network = functools.cache(random_network)


@functools.cache
def pruned(seed):
    return run_passes(cached_network(seed, continuous=True), ())


def test_what_is_unread_goes_except_inputs(b, rewrite):
    x, unread = b.input("x", (4,)), b.input("unread", (4,))
    b.add(TANH, b.add(ops.Concat(0), unread, b.constant(np.ones(2, np.float32))))
    first, _ = b.add_many(ops.Split(0, (1, 3)), x, names=["first", "rest"])
    result = rewrite([], first)
    assert [node.op.label for node in result.nodes] == ["Split"]
    assert list(result.types) == ["x", "unread", "first", "rest"]
    assert not result.constants


def test_an_unknown_pass_is_refused():
    with pytest.raises(ArgumentError, match="no pass called 'fuse'"):
        run_passes(random_network(0, 1), ["fuse"])


def test_a_second_rewrite_avoids_the_names_that_the_first_dropped():
    def twice_rewritten(unread):
        b = NetworkBuilder()
        x = b.input("x", (2, 3))
        b.add(TANH, x, name=unread)
        b.output(b.add(ops.Transpose((1, 0)), b.add(TANH, x, name="f"), name="y"))
        return run_passes(run_passes(b.build(), ()))

    (name,) = twice_rewritten("unread").derivations
    assert name not in twice_rewritten(name).types


def test_random_networks_hold_every_primitive_and_moderate_values():
    networks = [cached_network(seed) for seed in range(100)]
    used = [node.op for network in map(cached_network, range(250)) for node in network.nodes]
    assert set(map(type, used)) == {*ops.PRIMITIVES}
    assert {op.function for op in used if isinstance(op, ops.Elementwise)} == {*ops.Function}
    for network in networks:
        values = evaluate_network(network, random_inputs(network, 1))
        assert all(
            np.abs(value).max() < 1e4 for value in values.values() if value.dtype.kind == "f"
        )


@pytest.mark.parametrize("name", PASSES)
def test_each_pass_fires_and_keeps_every_value(name):
    fired = 0
    for seed in SEEDS:
        result = run_passes(pruned(seed), [name])
        if result.nodes != pruned(seed).nodes and fired < 8:
            assert_faithful(pruned(seed), result, exact=name not in ROUNDING_PASSES)
            fired += 1
    assert fired >= 2


@pytest.mark.parametrize("seed", SEEDS)
def test_the_exact_passes_together_keep_every_bit(seed):
    network = cached_network(seed)
    assert_faithful(network, run_passes(network, PASSES.keys() - ROUNDING_PASSES))


@pytest.mark.parametrize("seed", SEEDS)
def test_all_passes_reach_a_fixed_point(seed):
    network = cached_network(seed, continuous=True)
    before = str(network)
    result = run_passes(network)
    assert_faithful(network, result, exact=False)
    assert run_passes(result).nodes == result.nodes == run_passes(network).nodes
    assert str(network) == before


def test_a_reorder_climbs_a_chain_deeper_than_the_call_stack(b):
    x = b.input("x", (2, 3))
    for _ in range(3000):
        x = b.add(TANH, x)
    b.output(b.add(ops.Transpose((1, 0)), x))
    assert [node.op.label for node in run_passes(b.build()).nodes] == ["Transpose"] + [
        "Tanh"
    ] * 3000
