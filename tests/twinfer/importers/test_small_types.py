"""bfloat16, floats of 4 to 8 bits and integers of 2 or 4 bits, against ml-dtypes' conversions."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import twinfer
from support.checking import assert_agrees
from support.command_line import twinfer_command  # noqa: F401
from support.onnx_models import make_model, single_node
from support.operands import Input, noise
from twinfer_accel.kernels import elementwise
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = [*FLOAT8, "float4_e2m1fn", "bfloat16"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
BFLOAT16 = ml_dtypes.bfloat16


def code_of(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name, name)))


def converted(operand, name, backend="reference", **attributes):
    model, inputs = single_node("Cast", operand, to=code_of(name), opset=25, **attributes)
    return twinfer.load(model, backend).run(inputs)["y0"]


@np.errstate(all="ignore")
def around_every_tie():
    """Each tie of a small float ends in 15 zeros. Beside it lie its float32 neighbours."""
    ties = (np.arange(2**17, dtype=np.uint32) << 15).view(np.float32)
    return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def assert_same_numbers(actual, expected):
    assert actual.dtype == expected.dtype
    ours, theirs = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.full
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", FLOATS)
def test_a_float_rounds_to_the_nearest(backend, name, saturate):
    x, dtype = around_every_tie(), np.dtype(getattr(ml_dtypes, name))
    x = x[~np.isnan(x)] if name == "float4_e2m1fn" else x
    with np.errstate(all="ignore"):
        saturates = saturate and name in FLOAT8
        expected = numpy_helper.saturate_cast(x, dtype) if saturates else x.astype(dtype)
    assert_same_numbers(converted(Input(x), name, backend, saturate=saturate), expected)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("up", [1, 2, 2, 2, 2**-9]),
        ("down", [1, 1, 1, 2, 2**-10]),
        ("nearest", [1, 1, 2, 2, 2**-10]),
    ],
)
def test_powers_of_two_round_as_asked(mode, expected):
    x = Input(np.float32([1, 1.49, 1.5, 2, 0.001]))
    assert converted(x, "float8_e8m0fnu", round_mode=mode).tolist() == expected


@pytest.mark.parametrize("name", INTEGERS)
def test_an_integer_wraps(name):
    x = np.arange(-20, 20, dtype=np.int16)
    assert_same_numbers(converted(Input(x), name), x.astype(getattr(ml_dtypes, name)))


@pytest.mark.parametrize("form", [Input, np.asarray], ids=["input", "constant"])
@pytest.mark.parametrize("name", [*FLOATS[:-1], "float8_e8m0fnu", *INTEGERS])
def test_every_code_is_read(name, form):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype).bits
    x = np.arange(2**bits, dtype=np.uint8).view(dtype)
    assert_same_numbers(converted(form(x), "float32"), x.astype(np.float32))


def test_an_input_in_the_wider_type_is_converted():
    model, _ = single_node("Cast", Input(np.zeros(2, BFLOAT16)), to=code_of("float32"))
    y = twinfer.load(model, "reference").run({"x0": np.float32([1.001, 257])})["y0"]
    assert y.tolist() == [1, 256]


def test_each_operator_on_bfloat16_rounds_once():
    nodes = [helper.make_node("MatMul", ["x", "w"], ["p"]), helper.make_node("Exp", ["p"], ["y"])]
    x, w = noise(9, 5).astype(BFLOAT16), noise(5, 7).astype(BFLOAT16)
    y = twinfer.load(make_model(nodes, {"x": x}, ["y"], {"w": w}), "reference").run({"x": x})["y"]
    product = (x.astype(float) @ w.astype(float)).astype(BFLOAT16)
    assert_same_numbers(y, np.exp(product.astype(float)).astype(BFLOAT16))


def test_packed_weights_may_lie_in_another_file(tmp_path):
    weights = np.arange(-4, 5).astype(ml_dtypes.int4)
    model, _ = single_node("DequantizeLinear", weights, np.float32(0.5))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    y = twinfer.load(tmp_path / "m.onnx", "reference").run({})["y0"]
    assert y.tolist() == (np.arange(-4, 5) / 2).tolist()


def test_run_saves_a_small_type_as_the_wider_one(twinfer_command, tmp_path):  # noqa: F811
    onnx.save(single_node("Neg", Input(np.zeros(3, BFLOAT16)))[0], tmp_path / "m.onnx")
    words = "run", tmp_path / "m.onnx", "--backend", "reference", "--output", tmp_path / "y.npy"
    assert twinfer_command(*words).status == 0
    assert np.load(tmp_path / "y.npy").dtype == np.float32


def quantized_product(name):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("Transpose", ["q"], ["t"]),
        helper.make_node("DequantizeLinear", ["t", "scale", "zero"], ["d"]),
        helper.make_node("MatMul", ["d", "w"], ["y"]),
    ]
    zero = np.zeros((), getattr(ml_dtypes, name))
    constants = {"scale": np.float32(0.1), "zero": zero, "w": noise(9, 4)}
    return twinfer.read_model(make_model(nodes, {"x": [9, 5]}, ["y"], constants, opset=25))


@pytest.mark.full
@pytest.mark.parametrize("name", ["float8_e4m3fn", "int4"])
def test_check_judges_a_quantised_product(device, name):
    assert_agrees(quantized_product(name), device)


@pytest.mark.full
def test_check_sees_a_kernel_that_keeps_a_bit_too_many(monkeypatch, main_device):
    def faulty(m, x, bits, least_exponent):
        return m.round_float(x, bits + 1, least_exponent)

    monkeypatch.setitem(elementwise.FUNCTIONS, twinfer.ops.Function.ROUND_FLOAT, faulty)
    result = check(quantized_product("float8_e4m3fn"), twinfer.backend("opencl", main_device))
    assert result.verdict is Verdict.DISAGREE
