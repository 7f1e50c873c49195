"""A half-precision operator rounds once, however many primitives it becomes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.onnx_models import single_node
from support.operands import Input, noise, outputs_of
from support.tflite_models import options, run_litert, single_operator
from twinfer.importers import read_model
from twinfer.importers.from_tflite.reader import read_tflite


def half(*shape, gain=1.0):
    return Input(np.float16(noise(*shape) * gain))


def as_type(operands, dtype):
    return [Input(x.array.astype(dtype)) if x.array.dtype == np.float16 else x for x in operands]


def assert_rounded_once(actual, wide):
    """Arithmetic in float32 tips a few results over a tie. A second rounding tips far more."""
    assert actual.dtype == np.float16
    assert (actual != wide.astype(np.float16)).mean() < 0.01
    np.testing.assert_allclose(actual, wide, rtol=2**-10, atol=2e-6)


ROWS, IMAGE, HEADS = half(32, 24), half(2, 6, 8, 8), half(2, 3, 8, 16)
GAIN, SHIFT = half(24), half(24, gain=0.3)
BY_CHANNEL = half(6), half(6, gain=0.3)
STEPS = half(6, 16, 4)

ONNX_CASES = [
    ("Attention", [HEADS, half(2, 3, 9, 16), half(2, 3, 9, 8)], {}),
    ("Einsum", [ROWS, half(24, 8), half(8, 20)], {"equation": "ij,jk,kl->il"}),
    ("Einsum", [half(32, 24, 3), half(24, 20)], {"equation": "ijn,jk->ik"}),
    ("Gemm", [ROWS, half(24, 24), SHIFT], {}),
    ("Gemm", [ROWS, half(24, 24)], {"alpha": 0.3}),
    ("GroupNormalization", [IMAGE, *BY_CHANNEL], {"num_groups": 2}),
    ("GRU", [STEPS, half(1, 24, 4), half(1, 24, 8, gain=0.3)], {"hidden_size": 8}),
    ("InstanceNormalization", [IMAGE, *BY_CHANNEL], {}),
    ("LayerNormalization", [ROWS, GAIN, SHIFT], {}),
    ("LeakyRelu", [ROWS], {"alpha": 0.3}),
    ("LSTM", [STEPS, half(1, 32, 4), half(1, 32, 8, gain=0.3)], {"hidden_size": 8}),
    ("MeanVarianceNormalization", [IMAGE], {}),
    ("RMSNormalization", [ROWS, GAIN], {}),
    ("RNN", [STEPS, half(1, 8, 4), half(1, 8, 8, gain=0.3)], {"hidden_size": 8}),
    ("RotaryEmbedding", [HEADS, half(2, 8, 8), half(2, 8, 8, gain=0.3)], {}),
    ("Softmax", [ROWS], {}),
]


@pytest.mark.parametrize(
    ("kind", "operands", "attributes"), ONNX_CASES, ids=[case[0] for case in ONNX_CASES]
)
def test_an_onnx_operator_rounds_once(kind, operands, attributes):
    model, inputs = single_node(kind, *operands, opset=23, **attributes)
    wide, wide_inputs = single_node(kind, *as_type(operands, np.float32), opset=23, **attributes)
    (expected,) = ReferenceEvaluator(wide).run(None, wide_inputs)
    assert_rounded_once(outputs_of(read_model(model), inputs)["y0"], expected)


def test_a_cube_rounds_once():
    model, inputs = single_node("Pow", ROWS, np.float16(3))
    assert_rounded_once(outputs_of(read_model(model), inputs)["y0"], np.float64(ROWS.array) ** 3)


def test_statistics_stay_float32():
    model, inputs = single_node("LayerNormalization", ROWS, GAIN, outputs=3)
    types = [y.dtype for y in outputs_of(read_model(model), inputs).values()]
    assert types == [np.float16, np.float32, np.float32]


TFLITE_CASES = [
    ("ADD_N", [ROWS, half(32, 24, gain=0.3), half(32, 24, gain=7)], None),
    ("FULLY_CONNECTED", [ROWS, half(24, 24), SHIFT], options("FullyConnected")),
    ("GELU", [ROWS], options("Gelu")),
    ("HARD_SWISH", [ROWS], None),
    ("L2_NORMALIZATION", [ROWS], options("L2Norm")),
    ("LEAKY_RELU", [ROWS], options("LeakyRelu", alpha=0.3)),
    ("LOG_SOFTMAX", [ROWS], None),
    ("RSQRT", [Input(abs(ROWS.array))], None),
    ("SOFTMAX", [ROWS], options("Softmax", beta=0.3)),
    ("SQUARED_DIFFERENCE", [ROWS, GAIN], None),
]


@pytest.mark.parametrize(
    ("kind", "operands", "table"), TFLITE_CASES, ids=[case[0] for case in TFLITE_CASES]
)
def test_a_tflite_operator_rounds_once(kind, operands, table):
    content, inputs = single_operator(kind, *operands, table=table, dtype="float16")
    expected = run_litert(*single_operator(kind, *as_type(operands, np.float32), table=table))
    assert_rounded_once(outputs_of(read_tflite(content, {}), inputs)["y0"], expected["y0"])
