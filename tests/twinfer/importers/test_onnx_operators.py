"""Each ONNX operator and attribute, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from scipy import special

from support.onnx_cases import (
    CASES,
    EXTREMES,
    STATISTICS,
    TRUTHS,
    X,
    case,
)
from support.onnx_models import run_onnxruntime, single_node
from support.operands import Input, assert_same_outputs, data, floats, noise, outputs_of
from twinfer import load
from twinfer.importers import read_model
from twinfer.importers.from_onnx import quantization, reader


def agree(model, inputs, **tolerances):
    actual = outputs_of(read_model(model, inputs=inputs), inputs)
    assert_same_outputs(actual, run_onnxruntime(model, inputs), **tolerances)


@pytest.mark.parametrize(("kind", "operands", "attributes"), CASES)
def test_operator_matches_onnxruntime(kind, operands, attributes):
    agree(*single_node(kind, *operands, **attributes))


@pytest.mark.parametrize(
    ("kind", "operands", "attributes"),
    [
        case("ThresholdedRelu", X),
        case("Shrink", X, bias=0.25, lambd=0.7),
        case("MeanVarianceNormalization", X, axes=[2, 3]),
        case("Attention", X, data(2, 4, 7, 6), data(2, 4, 7, 3), opset=23),
    ],
)
def test_a_standard_function_is_inlined(kind, operands, attributes):
    agree(*single_node(kind, *operands, **attributes))


@pytest.mark.parametrize(
    ("kind", "operands", "attributes", "shape"),
    [
        ("Conv", [data(0, 2, 4, 4), noise(3, 2, 3, 3)], {}, (0, 3, 2, 2)),
        ("ConvTranspose", [data(0, 2, 4), noise(2, 3, 3)], {}, (0, 3, 6)),
        ("MaxPool", [data(0, 2, 4)], {"kernel_shape": [2], "outputs": 2}, (0, 2, 3)),
        ("AveragePool", [data(0, 2, 4)], {"kernel_shape": [2]}, (0, 2, 3)),
        ("LRN", [data(0, 2, 4, 4)], {"size": 3}, (0, 2, 4, 4)),
        ("GroupNormalization", [data(0, 4, 2), *STATISTICS[:2]], {"num_groups": 2}, (0, 4, 2)),
        ("LayerNormalization", [data(0, 4), noise(4)], {}, (0, 4)),
        ("Resize", [data(0, 2, 4), None, floats(1, 1, 2)], {"mode": "linear"}, (0, 2, 8)),
        ("TopK", [data(2, 4), [0]], {"outputs": 2}, (2, 0)),
        ("GatherND", [X, Input(np.zeros((0, 2), np.int64))], {}, (0, 5, 6)),
        ("DynamicQuantizeLinear", [data(0, 4)], {"outputs": 3}, (0, 4)),
        ("MatMul", [data(2, 0), data(0, 3)], {}, (2, 3)),
    ],
)
def test_an_empty_tensor_passes_through(backend, kind, operands, attributes, shape):
    model, inputs = single_node(kind, *operands, **attributes)
    np.testing.assert_array_equal(load(model, backend).run(inputs)["y0"], np.zeros(shape))


def test_every_operator_has_a_case():
    tested = {entry.values[0] for entry in CASES} | {"Resize", "Upsample", *quantization.LOWERINGS}
    tested |= {"Expm1", "Log1p"}  # ONNX Runtime lacks these, and the node tests have many.
    assert tested == {*reader.LOWERINGS, "Constant"}


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_ceil_mode_over_every_small_window(kind, attributes):
    for extent, kernel, stride in itertools.product((4, 5), (1, 2, 3), (2, 3)):
        for pads in itertools.product(range(kernel), repeat=2):
            window = {"kernel_shape": [kernel], "strides": [stride], "pads": pads}
            agree(
                *single_node(
                    kind, data(1, 2, extent), ceil_mode=1, opset=22, **window, **attributes
                )
            )


def test_same_padding_covers_the_dilated_kernel():
    operands, window = (X, noise(3, 4, 2, 3)), {"dilations": [3, 2], "strides": [1, 2]}
    automatic, inputs = single_node("Conv", *operands, auto_pad="SAME_LOWER", **window)
    explicit, _ = single_node("Conv", *operands, pads=[2, 2, 1, 1], **window)
    assert_same_outputs(
        outputs_of(read_model(automatic), inputs), run_onnxruntime(explicit, inputs)
    )


@pytest.mark.parametrize(
    ("kind", "attributes", "formula"),
    [
        ("Elu", {}, lambda x: np.where(x > 0, x, np.expm1(x))),
        ("Celu", {"alpha": 0.25}, lambda x: np.where(x > 0, x, np.expm1(x * 4) / 4)),
        ("Selu", {"alpha": 2.0, "gamma": 0.5}, lambda x: np.where(x > 0, x / 2, np.expm1(x))),
        ("Softplus", {}, lambda x: np.logaddexp(x, 0)),
        ("Softsign", {}, lambda x: x / (1 + np.abs(x))),
        ("Gelu", {}, lambda x: x * special.ndtr(x)),
        ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(x, 0))),
        ("HardSwish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
        (
            "Gelu",
            {"approximate": "tanh"},
            lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ),
    ],
)
def test_activations_keep_their_precision_over_the_float_range(backend, kind, attributes, formula):
    model, inputs = single_node(kind, EXTREMES, **attributes)
    with np.errstate(over="ignore"):
        expected = {"y0": np.float32(formula(np.float64(EXTREMES.array)))}
    assert_same_outputs(load(model, backend).run(inputs), expected, rtol=2e-6, atol=1e-37)


def test_log_sum_exp_of_huge_and_infinite_terms(backend):
    rows = [(3e38, 3e38), (-3e38, 3e38), (-np.inf, -np.inf), (np.inf, 1), (-np.inf, 2), (np.nan, 0)]
    model, inputs = single_node("ReduceLogSumExp", Input(floats(*rows)), [1], keepdims=0)
    expected = {"y0": floats(3e38, 3e38, -np.inf, np.inf, 2, np.nan)}
    assert_same_outputs(load(model, backend).run(inputs), expected)


def test_log_softmax_keeps_a_tiny_result(backend):
    rows = floats((0, -30), (3e38, 3e38), (-np.inf, 5))
    model, inputs = single_node("LogSoftmax", Input(rows))
    expected = {"y0": floats((-np.exp(-30), -30), (-np.log(2), -np.log(2)), (-np.inf, 0))}
    assert_same_outputs(load(model, backend).run(inputs), expected, atol=0)


def test_a_half_precision_softmax_outgrows_the_largest_half():
    model, inputs = single_node("Softmax", Input(np.zeros(2**16, np.float16)))
    assert (outputs_of(read_model(model), inputs)["y0"] == 2.0**-16).all()


def test_an_old_opset_is_read_where_its_operators_have_not_changed():
    model, inputs = single_node("Not", TRUTHS[1], opset=1)
    assert outputs_of(read_model(model), inputs)["y0"].tolist() == [True, False]


@pytest.mark.parametrize("given", [np.asarray, Input])
def test_the_last_of_two_updates_to_one_place_stays(given):
    indices = given(np.array([2, 0, -1]))
    model, inputs = single_node("ScatterElements", Input(floats(1, 2, 3)), indices, floats(7, 8, 9))
    assert outputs_of(read_model(model), inputs)["y0"].tolist() == [8, 2, 9]


def test_the_steps_of_a_recurrent_layer_share_their_weights():
    def constant_bytes(steps):
        model, _ = single_node("GRU", data(steps, 1, 2), noise(1, 24, 2), noise(1, 24, 8))
        return sum(x.nbytes for x in read_model(model).constants.values() if x.size > 8)

    assert constant_bytes(9) == constant_bytes(2)
