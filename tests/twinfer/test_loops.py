"""Recurrent layers are loops: on both twins, under the harness, and for backends without any."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from support.onnx_models import run_onnxruntime
from support.partial_backends import Products, Tail
from support.recurrent import recurrent
from twinfer import ops
from twinfer.errors import GraphError, UnsupportedError
from twinfer.graph.loops import unrolled
from twinfer.numpy_backend.backend import NumpyBackend, NumpyWorkload
from twinfer.numpy_backend.operators import evaluate, evaluate_network
from twinfer_harness.compare import compare
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

ADD, DIV = ops.Elementwise(ops.Function.ADD), ops.Elementwise(ops.Function.DIV)
LAYERS = {
    "LSTM": {"direction": "bidirectional", "batch": 5, "hidden": 19, "lengths": [60, 1, 7, 0, 59]},
    "GRU": {"linear_before_reset": 1, "hidden": 70},
    "RNN": {"direction": "reverse", "batch": 2, "hidden": 3, "clip": 0.5},
}


@pytest.mark.parametrize("kind", LAYERS)
def test_the_network_does_not_grow_with_the_sequence(kind):
    short, long = (twinfer.read_model(recurrent(kind, steps)[0]) for steps in (10, 100_000))
    assert len(short.nodes) == len(long.nodes) < 20


@pytest.mark.full
@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_equals_onnx_runtime_and_each_trip_is_judged(kind, backend):
    model, inputs = recurrent(kind, 60, **LAYERS[kind])
    got = twinfer.load(model, backend).run(inputs)
    for name, expected in run_onnxruntime(model, inputs).items():
        np.testing.assert_allclose(got[name], expected, atol=1e-5)
    assert_agrees(twinfer.read_model(model), backend, inputs)


@pytest.mark.full
@pytest.mark.parametrize(("batch", "hidden"), [(1, 150), (3, 100), (37, 40)])
def test_threads_that_share_a_loop_give_the_same_bits_every_time(batch, hidden, require_device):
    model, inputs = recurrent("GRU", 200, batch, hidden)
    alone, shared = (
        twinfer.load(model, device=require_device("cpu"), threads=n) for n in (1, None)
    )
    expected = alone.run(inputs)["y0"]
    np.testing.assert_allclose(expected, run_onnxruntime(model, inputs)["y0"], atol=1e-5)
    for _ in range(20):
        np.testing.assert_array_equal(shared.run(inputs)["y0"], expected)


@pytest.mark.full
def test_the_states_stay_float32_in_half_precision(device):
    model, inputs = recurrent("LSTM", 60)
    options = twinfer.Options(precision="float16")
    assert_agrees(twinfer.read_model(model), device, inputs, options=options)


def test_an_unrolled_loop_has_the_same_bits():
    model, inputs = recurrent("LSTM", 60, **LAYERS["LSTM"])
    network = twinfer.read_model(model)
    spelled = unrolled(network)
    assert not any(isinstance(node.op, ops.Recur) for node in spelled.nodes)
    looped, flat = evaluate_network(network, inputs), evaluate_network(spelled, inputs)
    for tensor in network.outputs.values():
        np.testing.assert_array_equal(flat[tensor], looped[tensor])


def _backend(workload):
    class Faulty(NumpyBackend):
        def create_workloads(self, groups):
            return [workload(group, group.inputs) for group in groups]

    return Faulty()


def _with_faulty_trip(fault):
    """A backend whose trip 90 starts from `fault` of the states so far."""

    class Workload(NumpyWorkload):
        def evaluate(self, op, operands):
            results = evaluate(op, operands)
            if isinstance(op, ops.Recur):
                (states,), (x, _, *weights) = results, operands
                states[90:] = evaluate(op, [x[90:], fault(states[:90]), *weights])[0]
            return results

    return _backend(Workload)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda states: states[-2], id="stale"),
        pytest.param(lambda states: np.float32(np.float16(states[-1])), id="rounded to half"),
    ],
)
def test_one_faulty_trip_in_a_hundred_is_found(fault):
    model, inputs = recurrent("LSTM", 100, hidden=4)
    first = check(twinfer.read_model(model), _with_faulty_trip(fault), inputs).findings[0]
    assert (first.verdict, first.nodes) == (Verdict.DISAGREE, ("subject",))
    assert first.worst.index[0] == 90


def test_a_backend_without_loops_gets_each_trip():
    model, inputs = recurrent("GRU", 3, hidden=9)
    network, reference = twinfer.read_model(model), twinfer.backend("reference")
    result = check(network, [Products(), reference], inputs)
    assert result.verdict is Verdict.AGREE
    faulty = check(network, [Tail(), reference], inputs)
    assert [finding.verdict for finding in faulty.findings] == [Verdict.DISAGREE] * (1 + 2 * 2)


def test_a_subclass_of_the_reference_runs_its_own_kernels_in_a_cell():
    class Workload(NumpyWorkload):
        def evaluate(self, op, operands):
            is_tanh = op == ops.Elementwise(ops.Function.TANH)
            return [np.clip(operands[0], -1, 1)] if is_tanh else super().evaluate(op, operands)

    model, inputs = recurrent("RNN", 5)
    assert check(twinfer.read_model(model), _backend(Workload), inputs).verdict is Verdict.DISAGREE


def test_a_loop_too_long_to_unroll_is_refused():
    with pytest.raises(UnsupportedError, match="has to be unrolled, into more than 262,144"):
        twinfer.load(recurrent("LSTM", 100_000, hidden=1)[0], [Products(), "reference"])


@pytest.mark.full
def test_compare_judges_the_outputs_of_a_loop():
    model, inputs = recurrent("LSTM", 60)
    outputs = run_onnxruntime(model, inputs)
    assert compare(model, inputs | outputs).verdict is Verdict.AGREE
    outputs["y0"][50] = outputs["y0"][49]
    assert compare(model, inputs | outputs).verdict is Verdict.DISAGREE


@pytest.mark.parametrize(
    ("cell", "dtype", "complaint"),
    [
        (((ADD, (0, 3)),), "float32", "lacks an operand"),
        (((ADD, (0, 2)),), "float32", "cannot hold this"),
        (((ops.MatMul(), (0, 1)),), "float32", "cannot hold this MatMul"),
        (((ops.Transpose((1, 0)), (1,)),), "float32", "cannot hold this Transpose"),
        (((DIV, (0, 1)),), "int32", "cannot hold this"),
        (((ops.Concat(1), (0, 1)),), "float32", "turns the state"),
        (((ADD, (0, 1)),), "float16", "float16"),
    ],
)
def test_a_cell_that_mixes_rows_or_could_fail_is_refused(cell, dtype, complaint):
    s = Sketch()
    operands = s.x(5, 2, 2, dtype=dtype), s.x(2, 2, dtype=dtype), s.x(2, 2, dtype=dtype)
    with pytest.raises(GraphError, match=complaint):
        s.add(ops.Recur(cell), *operands)
