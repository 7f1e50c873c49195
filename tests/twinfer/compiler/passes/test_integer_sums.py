"""Products of dequantised operands run in integers, and are held to the float bounds."""

import numpy as np
import pytest
from onnx import helper

import twinfer
from support.checking import assert_agrees
from support.onnx_models import make_model
from twinfer import ops
from twinfer.compiler.passes import integer_sums
from twinfer.compiler.passes.integer_sums import sum_in_integers
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

LAYERS = {
    "padded": ("Conv", (1, 5, 6, 7), (11, 5, 3, 3), {"pads": [1, 1, 1, 1]}),
    "depthwise": ("Conv", (2, 9, 5, 5), (9, 1, 3, 3), {"group": 9, "pads": [1, 0, 1, 2]}),
    "dense": ("Gemm", (3, 40), (13, 40), {"transB": 1}),
}
WEIGHTS = {
    "symmetric": (np.int8, 0, False),
    "by channel": (np.int8, 0, True),
    "unsigned": (np.uint8, 31, False),
}


def qdq(layer, weights="symmetric", requantized=True, nudge=1.0):
    (kind, x_shape, shape, attributes), (dtype, zero, by_channel) = LAYERS[layer], WEIGHTS[weights]
    rng, scales = np.random.default_rng(0), shape[:1] if by_channel else ()
    constants = {
        "s": np.float32(0.037),
        "z": np.uint8(99),
        "q": rng.integers(-127, 128, shape).astype(dtype),
        "qs": np.float32(rng.uniform(0.001, 0.003, scales)),
        "qz": np.full(scales, zero, dtype),
        "nudges": np.float32(rng.uniform(1, nudge, shape)),
        "b": np.float32(rng.standard_normal(shape[0])),
    }
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "s", "z"], ["real"]),
        helper.make_node("DequantizeLinear", ["q", "qs", "qz"], ["steps"], axis=0),
        helper.make_node("Mul", ["steps", "nudges"], ["w"]),
        helper.make_node(kind, ["real", "w", "b"], ["sum"], "subject", **attributes),
        helper.make_node("QuantizeLinear", ["sum", "s", "z"], ["y"]),
    ]
    inputs = {"x": rng.integers(0, 256, x_shape).astype(np.uint8)}
    model = make_model(nodes, inputs, ["y" if requantized else "sum"], constants)
    return twinfer.read_model(model), inputs


def sum_types(network):
    sums = (node for node in network.nodes if isinstance(node.op, ops.Conv | ops.MatMul))
    return [network.types[node.output].dtype.name for node in sums]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_sum_is_of_integers_and_keeps_its_value(layer, weights):
    network, inputs = qdq(layer, weights, requantized=False)
    rewritten = sum_in_integers(network)
    assert sum_types(rewritten) == ["int32"]
    before, after = (evaluate_network(x, inputs)["sum"] for x in (network, rewritten))
    np.testing.assert_allclose(after, before, atol=1e-6 * np.abs(before).max())


def test_weights_that_are_no_multiples_of_a_step_stay_floats():
    assert sum_types(sum_in_integers(qdq("padded", nudge=1.00001)[0])) == ["float32"]


def pooled(scale=0.037, zero=99, outputs=("y",)):
    constants = {"s": np.float32(0.037), "z": np.uint8(99)}
    constants |= {"t": np.float32(scale), "u": np.uint8(zero)}
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "s", "z"], ["real"]),
        helper.make_node("MaxPool", ["real"], ["best"], kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
        helper.make_node("QuantizeLinear", ["best", "t", "u"], ["y"]),
    ]
    inputs = {"x": np.random.default_rng(0).integers(0, 256, (1, 9, 6, 7), np.uint8)}
    return twinfer.read_model(make_model(nodes, inputs, list(outputs), constants)), inputs


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, "uint8"),
        ({"scale": 0.038}, "float32"),
        ({"zero": 0}, "float32"),
        ({"outputs": ("y", "best")}, "float32"),
    ],
)
def test_a_pool_takes_bytes_only_between_a_dequantiser_and_its_inverse(settings, dtype):
    network, inputs = pooled(**settings)
    rewritten = sum_in_integers(network)
    (pool,) = (node for node in rewritten.nodes if isinstance(node.op, ops.MaxPool))
    assert rewritten.types[pool.output].dtype == dtype
    np.testing.assert_equal(*(evaluate_network(x, inputs)["y"] for x in (network, rewritten)))


@pytest.fixture
def integer_backend(require_device):
    backend = twinfer.backend("opencl", require_device("cpu"))
    backend.sums_in_integers = True
    return backend


def test_without_fusion_no_tensor_that_the_model_lacks_is_made(integer_backend):
    network, options = qdq("padded")[0], twinfer.Options(fusion=False)
    assert sum_types(twinfer.optimize(network, [integer_backend]).network) == ["int32"]
    assert sum_types(twinfer.optimize(network, [integer_backend], False, options).network) == [
        "float32"
    ]


@pytest.mark.full
@pytest.mark.parametrize("requantized", [False, True])
@pytest.mark.parametrize(("layer", "weights"), list(zip(LAYERS, reversed(WEIGHTS))))
def test_check_agrees(layer, weights, requantized, integer_backend):
    network, inputs = qdq(layer, weights, requantized)
    assert_agrees(network, integer_backend, inputs)


@pytest.mark.full
def test_check_agrees_on_a_pool_of_bytes(integer_backend):
    network, inputs = pooled()
    assert_agrees(network, integer_backend, inputs)


@pytest.mark.full
def test_check_finds_a_wrong_zero_point(integer_backend, monkeypatch):
    stored = integer_sums.stored_bytes
    monkeypatch.setattr(integer_sums, "stored_bytes", lambda *given: (*stored(*given)[:2], 100))
    network, inputs = qdq("padded")
    assert check(network, integer_backend, inputs).verdict is Verdict.DISAGREE
