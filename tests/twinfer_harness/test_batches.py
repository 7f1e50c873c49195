"""A batch that is judged in slices gets the verdict that it would get whole."""

import dataclasses

import numpy as np
import pytest
import threadpoolctl

from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Function
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness import batches
from twinfer_harness.diffs.values import ValueJudge, comparison
from twinfer_harness.diffs.values.estimate import Context, Error, Estimate
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.search.fuzz.generator import fuzz_case
from twinfer_harness.verdict import Verdict


@pytest.fixture(autouse=True)
def an_entry_at_a_time(monkeypatch):
    monkeypatch.setattr(batches, "SLICE_ELEMENTS", 1)
    monkeypatch.setattr(batches, "_WEIGHT_SHARE", 0)
    monkeypatch.setattr(comparison, "SLICE_ELEMENTS", 1)
    with threadpoolctl.threadpool_limits(2, "blas"), np.errstate(all="ignore"):
        yield


def chain(*operators, shape=(3, 3, 3)):
    builder = NetworkBuilder()
    x = y = builder.input("x", shape)
    for op in operators:
        y = builder.add(op, *[y, x][: op.arity[0]])
    builder.output(y, "y")
    return builder.build()


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        (ops.Softmax(0), (3, 3)),
        (ops.Normalize((0, 1), 1e-5), (3, 3)),
        (ops.CumSum(0), (3, 3)),
        (ops.Transpose((1, 0)), (3, 3)),
        (ops.MatMul(), (3, 3)),
        (ops.Slice((2, 0), (-1, 1), (3, 3)), (3, 3)),
        (ops.Reshape((2, 6)), (3, 4)),
    ],
)
def test_what_mixes_the_entries_stays_whole(op, shape):
    network = chain(op, shape=shape)
    assert batches.slices_of(network, network.nodes) is None


@pytest.mark.full
def test_slices_give_the_same_values_and_no_wider_bounds():
    sliced = 0
    for seed in range(120):
        network, inputs = fuzz_case(seed)
        try:
            values = evaluate_network(network, inputs)
        except OperandError:
            continue
        for name, y in batches.reference_outputs(network, inputs).items():
            expected = values[network.outputs[name]]
            assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        known = {*network.inputs, *network.constants}
        for position, node in enumerate(network.nodes):
            piece = Piece.cut(network, node.outputs[0], known)
            if position % 3 == 2:
                known.update(network.producers.keys() & values.keys() & set(node.inputs))
            if (parts := piece._in_slices(values, Context())) is None:
                continue
            whole = piece._as_a_whole(values, Context())
            bounded = np.broadcast_to(np.isfinite(whole.bound), whole.value.shape)
            same = (parts.value == whole.value) | (np.isnan(parts.value) & np.isnan(whole.value))
            assert (same | (abs(parts.value - whole.value * 1.0) <= whole.bound / 1e6))[
                bounded
            ].all()
            assert not (parts.bound > whole.bound * (1 + 1e-6)).any(), seed
            assert not whole.blindness
            sliced += 1
    assert sliced > 200


def test_a_fault_in_one_entry_is_found_at_its_index():
    rng = np.random.default_rng(0)
    network = chain(ops.MatMul(), ops.Softmax(2), ops.Reshape((3, 9)))
    inputs = {"x": rng.uniform(-1, 1, (3, 3, 3)).astype(np.float32)}
    assert len(batches.slices_of(network, network.nodes).spans) == 3
    y = batches.reference_outputs(network, inputs)["y"]
    assert np.array_equal(y, evaluate_network(network, inputs)[network.outputs["y"]])

    def judged(got):
        return ValueJudge(network, inputs).step([(Derivation(network.outputs["y"]), got)])[0]

    assert judged(y).verdict is Verdict.AGREE
    y[2, 8] *= 1.0001
    assert (judged(y).verdict, judged(y).failures) == (Verdict.DISAGREE, 1)
    assert judged(y).worst.index == (2, 8)


def test_one_entry_of_nan_does_not_make_a_batch_blind():
    network = chain(ops.Elementwise(Function.EXP))
    x = np.ones((3, 3, 3), np.float32)
    x[0] = np.nan
    piece = Piece.cut(network, network.outputs["y"], {"x"})
    assert not piece.evaluate({"x": x}, Context()).blindness
    assert piece.evaluate({"x": x * np.nan}, Context()).blindness


@pytest.mark.parametrize("seed", range(12))
def test_a_comparison_in_parts_equals_that_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    value = rng.standard_normal((5, 4))
    bound = rng.choice([0.5, 1, 0, np.inf][: 2 + seed % 3], value.shape)
    got = value + rng.standard_normal(value.shape) * rng.integers(2, size=(5, 1))
    estimate = Estimate(value, Error.of(bound))
    whole, parts = comparison._compared(got, estimate), comparison.compare(got, estimate)
    assert parts == dataclasses.replace(whole, squares=pytest.approx(whole.squares))
