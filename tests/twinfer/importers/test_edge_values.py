"""Values and shapes at the edge of what an operator takes, against the format's own runtime."""

import itertools

import numpy as np
import pytest

from support.microsoft_cases import RESULT, A, encoding, levels, own_node
from support.onnx_models import run_onnxruntime, single_node
from support.operands import Input, assert_same_outputs, data, floats, noise, outputs_of
from support.tflite_models import options, run_litert, single_operator
from twinfer import ModelError, read_model
from twinfer.importers.from_tflite.reader import read_tflite

INFINITIES = Input(floats(np.inf, -np.inf, 1))


def assert_as_onnxruntime(model, inputs):
    assert_same_outputs(outputs_of(read_model(model), inputs), run_onnxruntime(model, inputs))


def ours_and_litert(kind, *operands, **settings):
    content, inputs = single_operator(kind, *operands, **settings)
    return outputs_of(read_tflite(content, {}), inputs)["y0"], run_litert(content, inputs)["y0"]


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([INFINITIES], {"opset": 7, "min": 0.0}),
        ([INFINITIES], {"opset": 10, "max": 0.0}),
        ([INFINITIES, np.float32(0)], {"opset": 11}),
        ([INFINITIES, None, Input(np.array(0, np.float32))], {}),
        ([Input(np.float16(INFINITIES.array))], {}),
        ([Input(np.float64(INFINITIES.array))], {}),
    ],
)
def test_clip_cuts_infinity_at_a_bound_that_is_left_out(operands, attributes):
    assert_as_onnxruntime(*single_node("Clip", *operands, **attributes))


def test_a_default_is_the_float32_of_the_schema():
    model, inputs = single_node("LeakyRelu", Input(np.float64([-1])))
    assert outputs_of(read_model(model), inputs)["y0"] == -np.float64(np.float32(0.01))


@pytest.mark.parametrize("version", [11, 13])
def test_qlinear_softmax_takes_the_last_axis(version):
    assert_as_onnxruntime(*own_node("QLinearSoftmax", *A, *encoding(1 / 256, 0), version=version))


def test_qlinear_softmax_needs_its_opset():
    with pytest.raises(ModelError, match="'opset' is missing"):
        read_model(own_node("QLinearSoftmax", *A, *RESULT)[0])


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("count_include_pad", [0, 1])
def test_qlinear_average_pool_in_ceil_mode(count_include_pad, channels_last):
    x = Input(levels(1, 5, 6, 7)), *A[1:]
    for strides, pads in itertools.product([[2, 2], [3, 4]], [[0, 0, 0, 0], [1, 0, 1, 1]]):
        window = {"kernel_shape": [2, 3], "strides": strides, "pads": pads, "ceil_mode": 1}
        flags = {"count_include_pad": count_include_pad, "channels_last": channels_last}
        assert_as_onnxruntime(*own_node("QLinearAveragePool", *x, *RESULT, **window, **flags))


def test_qlinear_global_average_pool_with_channels_last():
    assert_as_onnxruntime(*own_node("QLinearGlobalAveragePool", *A, *RESULT, channels_last=1))


@pytest.mark.parametrize("indices", [np.zeros((1, 0), np.int64), Input(np.zeros((1, 0), np.int64))])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_scatter_nd_without_coordinates(indices, reduction):
    operands = data(2, 3), indices, data(1, 2, 3)
    assert_as_onnxruntime(*single_node("ScatterND", *operands, reduction=reduction))


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_gather_nd_without_coordinates(batch_dims):
    indices = np.zeros((2, 4, 0), np.int64)
    assert_as_onnxruntime(*single_node("GatherND", data(2, 3), indices, batch_dims=batch_dims))


@pytest.mark.parametrize("name", ["Affine", "ScaledTanh", "ThresholdedRelu"])
def test_recurrent_activations_take_their_parameters_in_turn(name):
    lists = {"activation_alpha": [0.3, 0.4], "activation_beta": [0.45, 0.7]}
    operands = data(3, 2, 4), noise(1, 15, 4), noise(1, 15, 5)
    model = single_node("GRU", *operands, hidden_size=5, activations=["HardSigmoid", name], **lists)
    assert_as_onnxruntime(*model)


@pytest.mark.parametrize("kind", ["FLOOR_DIV", "FLOOR_MOD"])
def test_floor_division_has_the_bits_of_litert(kind):
    sizes = floats(0.05, 0.1, 0.2, 0.6, 1, 2, 5, 6, 1e-30, 1e30, np.inf)
    a, b = np.meshgrid(floats(*sizes, *-sizes, 0, -0.0), floats(*sizes, *-sizes))
    # Whole quotients of every size that a float32 counts exactly, and their neighbours.
    divisors = noise(4000)
    near = divisors * np.float32(np.round(2 ** np.linspace(0, 23.9, 4000)))
    ours, theirs = ours_and_litert(kind, Input(np.append(a, near)), Input(np.append(b, divisors)))
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("rows", [[[1, 2, 5], [-1, -2, -5], [2**31 - 1] * 3], [[], []]])
def test_an_integer_mean_truncates(rows, dtype):
    x = Input(np.array(rows, dtype))
    means = ours_and_litert("MEAN", x, [1], table=options("Reducer"), dtype=dtype)
    np.testing.assert_array_equal(*means, strict=True)


@pytest.mark.parametrize("shape", [[-1, 0, 4], [0, -1], [-1, 4], [3, 0, -1]])
def test_an_empty_tensor_is_reshaped_with_an_open_extent(shape):
    ours, theirs = ours_and_litert("RESHAPE", data(2, 0, 4), shape)
    assert ours.shape == theirs.shape
