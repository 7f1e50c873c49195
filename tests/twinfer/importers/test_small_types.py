"""Floats of 4 to 8 bits and integers of 2 or 4 bits, against ml-dtypes' own conversions."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import twinfer
from support.onnx_models import make_model, single_node
from support.operands import Input, noise
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
FLOATS = [*FLOAT8, "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def code_of(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name, name)))


def converted(operand, name, backend="reference", **attributes):
    model, inputs = single_node("Cast", operand, to=code_of(name), opset=25, **attributes)
    return twinfer.load(model, backend).run(inputs)["y0"]


def around_every_tie():
    """Each tie of a small float is a half. Beside it lie its float32 neighbours."""
    ties = HALVES[::32].astype(np.float32)
    with np.errstate(all="ignore"):
        return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


def assert_same_numbers(actual, expected):
    assert actual.dtype == expected.dtype
    ours, theirs = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


@pytest.mark.parametrize("form", [Input, np.asarray], ids=["computed", "constant"])
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", FLOATS)
def test_a_float_rounds_to_the_nearest(name, saturate, form):
    x, dtype = around_every_tie(), np.dtype(getattr(ml_dtypes, name))
    x = x if name in FLOAT8 else x[~np.isnan(x)]
    with np.errstate(all="ignore"):
        expected = numpy_helper.saturate_cast(x, dtype) if saturate else x.astype(dtype)
    assert_same_numbers(converted(form(x), name, saturate=saturate), expected)


def test_the_backend_rounds_alike(backend):
    x = around_every_tie()
    with np.errstate(all="ignore"):
        expected = x.astype(ml_dtypes.float8_e4m3fn)
    assert_same_numbers(converted(Input(x), "float8_e4m3fn", backend, saturate=0), expected)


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


@pytest.mark.parametrize("form", [Input, np.asarray], ids=["computed", "constant"])
@pytest.mark.parametrize("name", FLOATS + INTEGERS)
def test_every_code_is_read(name, form):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(dtype).bits
    x = np.arange(2**bits, dtype=np.uint8).view(dtype)
    assert_same_numbers(converted(form(x), "float32"), x.astype(np.float32))


def test_an_input_of_another_type_is_refused():
    model, _ = single_node("Identity", Input(np.zeros(2, ml_dtypes.int4)), opset=25)
    with pytest.raises(twinfer.BindingError, match=r"must be int4\[2\].*ml_dtypes.int4"):
        twinfer.load(model, "reference").run({"x0": np.int8([1, 2])})


def test_arithmetic_on_codes_is_refused():
    x = Input(np.zeros(2, ml_dtypes.float8_e5m2))
    with pytest.raises(twinfer.UnsupportedError, match="Add on float8_e5m2 tensors"):
        twinfer.read_model(single_node("Add", x, x, opset=25)[0])


@pytest.mark.full
@pytest.mark.parametrize("name", ["float8_e4m3fn", "int4"])
def test_check_judges_a_quantised_product(backend, name):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("Transpose", ["q"], ["t"]),
        helper.make_node("DequantizeLinear", ["t", "scale", "zero"], ["d"]),
        helper.make_node("MatMul", ["d", "w"], ["y"]),
    ]
    zero = np.zeros((), getattr(ml_dtypes, name))
    constants = {"scale": np.float32(0.1), "zero": zero, "w": noise(9, 4)}
    network = twinfer.read_model(make_model(nodes, {"x": [9, 5]}, ["y"], constants, opset=25))
    assert check(network, backend).verdict is Verdict.AGREE
