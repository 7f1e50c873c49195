"""Each quantised TFLite operator against LiteRT's reference kernels, bit for bit."""

import numpy as np
import pytest

import twinfer
from support import int16_cases
from support.operands import Input, assert_same_outputs, data, outputs_of
from support.quantized_cases import CASES, Draw
from support.tflite_models import Scaled, options, run_litert, single_operator
from twinfer.errors import ModelError, UnsupportedError
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.importers.from_tflite import quantized
from twinfer.importers.from_tflite.reader import read_tflite

each_case = pytest.mark.parametrize("key", CASES, ids=lambda key: "-".join(filter(None, key)))
each_twin = pytest.mark.parametrize(
    "twin", ["reference", pytest.param("opencl", marks=pytest.mark.full)]
)


def agree(content, inputs, twin=None):
    """Without a `twin`, the imported graph is evaluated as it is."""
    network = read_tflite(content, {})
    actual = outputs_of(network, inputs) if twin is None else load(network, twin).run(inputs)
    assert_same_outputs(actual, run_litert(content, inputs), rtol=0, atol=0)
    return network


def load(network, twin):
    return twinfer.load(network, twin, device="cpu" if twin == "opencl" else None)


@each_case
def test_operator_equals_litert(key):
    for seed in range(4):
        agree(*CASES[key](Draw(key[2], seed)))


@pytest.mark.full
@each_case
def test_operator_equals_litert_over_many_scales(key):
    for seed in range(4, 40):
        agree(*CASES[key](Draw(key[2], seed)))


@pytest.mark.full
@each_case
def test_operator_on_opencl_equals_litert(key):
    agree(*CASES[key](Draw(key[2], 5)), "opencl")


@pytest.mark.parametrize(
    "seeds", [[1], pytest.param(range(2, 10), marks=pytest.mark.full)], ids=["one", "more"]
)
@pytest.mark.parametrize("key", int16_cases.CASES, ids=lambda key: "-".join(filter(None, key)))
def test_an_operator_on_int16_equals_litert(key, seeds):
    for seed in seeds:
        agree(*int16_cases.CASES[key](int16_cases.Draw16(seed)))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "SOFTMAX"])
def test_an_operator_on_int16_and_opencl_equals_litert(kind):
    agree(*int16_cases.CASES[kind, ""](int16_cases.Draw16(0)), "opencl")


def test_an_int16_sum_of_the_early_kind_is_refused():
    with pytest.raises(UnsupportedError, match="all powers of two"):
        read_tflite(int16_cases.CASES["ADD", ""](int16_cases.Draw16(0))[0], {})


def test_a_slope_is_scaled_in_float64():
    agree(*CASES["PRELU", "", "int8"](Draw("int8", 97)))


def test_every_operator_has_a_case():
    assert {kind for kind, _, _ in CASES} == {*quantized.LOWERINGS}


@each_twin
@pytest.mark.parametrize(("rounding", "result"), [("DOUBLE", 12), ("SINGLE", 11)])
def test_the_rounding_rule_is_an_attribute_of_the_node(twin, rounding, result):
    builder = NetworkBuilder()
    operands = (builder.constant(np.int32(n)) for n in (1583594044, -9))
    x = builder.input("x", [1], "int32")
    builder.output(builder.add(ops.Rescale(ops.Rounding[rounding]), x, *operands), "y")
    assert load(builder.build(), twin).run({"x": np.int32([7984])})["y"].tolist() == [result]


def identity_layer(kind, sums, scales):
    """A layer whose accumulators are `sums` plus each int8 value, with an output scale of 1."""
    unit = (1, 1) if kind == "CONV_2D" else ()
    x = Input(np.arange(-128, 128, dtype=np.int8).reshape(256, *unit, 1))
    weights = Scaled(np.ones((len(sums), *unit, 1), np.int8), scales[1])
    bias = Scaled(np.int32(sums), scales[0] * scales[1])
    table = options("Conv2D", strideH=1, strideW=1) if unit else options("FullyConnected")
    operands = Scaled(x, scales[0]), weights, bias
    return single_operator(kind, *operands, table=table, dtype=Scaled("int8", 1.0))


@each_twin
@pytest.mark.parametrize(("kind", "result"), [("CONV_2D", 12), ("FULLY_CONNECTED", 11)])
def test_convolution_rounds_twice_and_a_dense_layer_once(twin, kind, result):
    content, inputs = identity_layer(kind, [7984], (1.0, 1583594044 / 2**40))
    network = agree(content, inputs, twin)
    assert outputs_of(network, inputs)["y0"][128].item() == result


@each_twin
@pytest.mark.parametrize("scales", [(0.5, 2.0**-7), (0.1, 0.1), (0.3, 1 / 60), (0.7, 0.0031)])
def test_a_dense_layer_rounds_every_sum_as_float64_does(twin, scales):
    agree(*identity_layer("FULLY_CONNECTED", range(-(2**16), 2**16, 256), scales), twin)


def test_inputs_and_outputs_show_their_quantisation():
    x = Scaled(Input(np.zeros(4, np.uint8)), 0.5, 7)
    content, _ = single_operator("RESHAPE", x, [4], dtype=Scaled("uint8", 0.25, 9))
    model = load(read_tflite(content, {}), "reference")
    assert model.inputs["x0"].quantization == twinfer.Quantization((0.5,), (7,))
    assert model.outputs["y0"].quantization == twinfer.Quantization((0.25,), (9,))


def test_intermediates_carry_no_scale():
    network = read_tflite(CASES["ADD", "", "int8"](Draw("int8", 1))[0], {})
    assert {name for name, t in network.types.items() if t.quantization} == {"x0", "x1", "y0"}


@pytest.mark.parametrize("length", [600, 5000])
def test_softmax_of_a_long_flat_row_is_zero(length):
    """LiteRT's shift, and then its sum, leave 32 bits here."""
    x = Scaled(Input(np.zeros((1, length), np.uint8)), 0.1)
    table, result = options("Softmax", beta=1.0), Scaled("uint8", 1 / 256)
    content, inputs = single_operator("SOFTMAX", x, table=table, dtype=result)
    assert not outputs_of(read_tflite(content, {}), inputs)["y0"].any()


def test_tiny_quotients_give_zero_and_a_zero_divisor_an_error():
    a, b = (Scaled(Input(np.int8(values)), 1.0) for values in ([0, 1, -1], [127, 127, 99]))
    content, inputs = single_operator("DIV", a, b, table=options("Div"), dtype=Scaled("int8", 1.0))
    assert not outputs_of(read_tflite(content, {}), inputs)["y0"].any()
    inputs["x1"][1] = 0
    with pytest.raises(twinfer.OperandError, match="divided by zero"):
        outputs_of(read_tflite(content, {}), inputs)


BYTES = Input(np.zeros((2, 2), np.int8))
INT8 = Scaled("int8", 0.1)


@pytest.mark.parametrize(
    ("kind", "operands", "result", "cause"),
    [
        ("FULLY_CONNECTED", [data(2, 2), Scaled(BYTES.array, 0.1, 3)], "float32", "a zero point"),
        ("FULLY_CONNECTED", [BYTES, BYTES], "int8", "on int8 tensors without a scale"),
        ("EXP", [Scaled(Input(np.int16([1])), 0.1)], Scaled("int16", 0.1), "quantised int16"),
        ("TANH", [Scaled(BYTES, [0.1, 0.2])], INT8, "with a scale for each channel"),
        ("FLOOR", [Scaled(BYTES, 0.1)], INT8, "FLOOR on quantised tensors"),
    ],
)
def test_what_cannot_be_exact_is_refused(kind, operands, result, cause):
    with pytest.raises(UnsupportedError, match=cause):
        read_tflite(single_operator(kind, *operands, dtype=result)[0], {})


@pytest.mark.parametrize(
    ("scale", "zero_point", "cause"),
    [
        (0.0, 0, "a scale is 0"),
        (-1.0, 0, "negative or not finite"),
        (np.nan, 0, "negative or not finite"),
        (0.1, 128, "a zero point leaves int8"),
        ([0.1, 0.2, 0.3], 0, "do not fit"),
    ],
)
def test_invalid_quantisation_is_an_error(scale, zero_point, cause):
    with pytest.raises(ModelError, match=cause):
        read_tflite(single_operator("RELU", Scaled(BYTES, scale, zero_point), dtype=INT8)[0], {})
