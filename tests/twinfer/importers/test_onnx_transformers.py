"""The operators that ONNX Runtime's tools put in transformers, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import twinfer
from support.onnx_models import make_model, run_onnxruntime
from support.operands import assert_same_outputs, data, noise, outputs_of
from support.transformer_cases import CASES, GAMMA, X, codes, grouped, transformer_node, whole
from twinfer import ops
from twinfer.importers import read_model
from twinfer.importers.from_onnx import transformers


@pytest.mark.parametrize(("kind", "operands", "attributes"), CASES)
def test_operator_matches_onnxruntime(kind, operands, attributes):
    model, inputs = transformer_node(kind, *operands, **attributes)
    assert_same_outputs(outputs_of(read_model(model), inputs), run_onnxruntime(model, inputs))


def test_every_operator_has_a_case():
    kinds = {kind.split(".")[-1] for kind in transformers.LOWERINGS}
    assert {entry.values[0] for entry in CASES} == kinds


@pytest.mark.parametrize(
    ("dtype", "low", "high", "has_zeros", "bits"),
    [("int8", -8, 8, False, 4), ("uint8", 0, 16, True, 4), ("int8", -128, 128, True, 8)],
)
def test_blocked_weights_stay_packed(dtype, low, high, has_zeros, bits):
    random = np.random.default_rng(0)
    constants = {"w": random.integers(low, high, (21, 5), dtype), "s": noise(3, 5) / high}
    if has_zeros:
        constants["z"] = random.integers(low, high, (3, 5), dtype)
    nodes = [
        helper.make_node("DequantizeLinear", list(constants), ["wide"], axis=0, block_size=8),
        helper.make_node("MatMul", ["x", "wide"], ["y"]),
    ]
    inputs = {"x": noise(3, 21)}
    model = make_model(nodes, inputs, ["y"], constants)
    network = read_model(model)
    assert network.nodes[0].op == ops.Dequantize(bits, 8, 21)
    assert_same_outputs(outputs_of(network, inputs), run_onnxruntime(model, inputs))


@pytest.mark.parametrize(
    ("kind", "operands", "attributes"),
    [grouped(1, 6, [8], total=np.int32(7)), grouped(3, 6, [2], total=whole(9))],
)
def test_lengths_that_do_not_fit_the_cache_are_refused(kind, operands, attributes):
    model, inputs = transformer_node(kind, *operands, **attributes)
    with pytest.raises(twinfer.OperandError, match="'subject'"):
        twinfer.load(model, "reference").run(inputs)


@pytest.mark.parametrize(
    ("kind", "operands", "attributes", "error", "complaint"),
    [
        ("BiasGelu", [X], {}, twinfer.ModelError, "operand 1 is missing"),
        ("QuickGelu", [X], {"alpha": "1"}, twinfer.ModelError, "alpha must be of type float"),
        ("MultiHeadAttention", [X, X, X], {"num_heads": 3}, twinfer.ModelError, "3 heads"),
        ("Gelu", [X, GAMMA], {}, twinfer.UnsupportedError, "with operand 1"),
        ("FusedMatMul", [X, data(16, 2)], {"transBatchA": 1}, twinfer.UnsupportedError, "BatchA"),
        (
            "MatMulNBits",
            [X, codes(7, 1, 8), noise(6)],
            {"K": 16, "N": 7, "block_size": 16},
            twinfer.ModelError,
            r"cannot reshape float32\[6\]",
        ),
    ],
)
def test_a_node_that_cannot_be_read_is_named(kind, operands, attributes, error, complaint):
    with pytest.raises(error, match=complaint) as caught:
        read_model(transformer_node(kind, *operands, **attributes)[0])
    assert "'subject'" in str(caught.value)
