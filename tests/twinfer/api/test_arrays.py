"""Inputs as people have them, and wrong arguments to `load`."""

import numpy as np
import pytest

import twinfer
from support.command_line import save_model
from twinfer.api.arrays import as_input
from twinfer.graph.types import Quantization, TensorType

QUANTIZED = TensorType((2,), np.dtype("int8"), Quantization((0.5,), (-3,)))


def pair(dtype):
    return TensorType((2,), np.dtype(dtype))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float64([1, np.inf]), pair("float32")),
        (np.float16([1, 2]), pair("float32")),
        (np.array([1, 2], ">f4"), pair("float32")),
        ([1, 2], pair("float32")),
        ((1.5, 2), pair("float16")),
        (np.int64([-128, 127]), QUANTIZED),
        (np.array([True, False]), pair("int64")),
        (np.ma.array([1.0, 2.0]), pair("float32")),
    ],
)
def test_conversions_keep_the_values(value, expected):
    array = as_input("x", value, expected)
    assert (array.dtype, array.tolist()) == (expected.dtype, np.asarray(value).tolist())


@pytest.mark.parametrize(
    ("value", "expected", "cause"),
    [
        (np.float32([1, 2]), QUANTIZED, r"quantised, so give round\(x / 0.5\) \+ \(-3\)"),
        (np.uint8([1, 2]), QUANTIZED, "different zero points"),
        ([1, 128], QUANTIZED, "from 1 to 128, outside -128 to 127"),
        (np.uint64([0, 2**63]), pair("int64"), "outside"),
        (np.float32([1, 2]), pair("int32"), "round the floats"),
        (np.uint8([1, 2]), pair("float32"), "may need scaling"),
        ([1.0, 1e39], pair("float32"), "1e\\+39 is too large"),
        ([1j, 2], pair("float32"), "real numbers"),
        (["1", "2"], pair("float32"), "real numbers"),
        ([1, 2], pair("bool"), "which numbers are true"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), pair("float32"), "masked"),
    ],
)
def test_a_lossy_or_ambiguous_conversion_is_refused(value, expected, cause):
    with pytest.raises(twinfer.BindingError, match=f"input 'x'.*{cause}"):
        as_input("x", value, expected)


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 6, 5, 3), r"channels last \(NHWC\) while.*moveaxis\(x, 3, 1\)"),
        ((6, 5, 3), r"moveaxis\(x\[None\], 3, 1\)"),
        ((3, 6, 5), "add the batch axis"),
    ],
)
def test_a_mistaken_layout_is_named(batch, shape, cause, tmp_path):
    model = twinfer.load(save_model(tmp_path / "m.onnx", batch), "reference")
    with pytest.raises(twinfer.BindingError, match=cause):
        model.run({"x": np.zeros(shape, "float32")})


@pytest.mark.parametrize(
    "arguments",
    [
        {"backend": None},
        {"backend": []},
        {"backend": [3]},
        {"device": 1.5},
        {"shapes": (1, 3, 6, 5)},
        {"precision": None},
        {"threads": 0},
        {"threads": "2"},
        {"limits": 5},
        {"backend": twinfer.backend("reference"), "threads": 2},
    ],
    ids="-".join,
)
def test_a_wrong_argument_to_load_is_an_argument_error(arguments, tmp_path):
    with pytest.raises(twinfer.ArgumentError):
        twinfer.load(save_model(tmp_path / "m.onnx", 1), **{"backend": "reference"} | arguments)


def test_the_environment_gives_the_default_thread_count(monkeypatch):
    monkeypatch.setenv("TWINFER_THREADS", "3")
    assert [twinfer.backend("reference", threads=n).threads for n in (None, 1)] == [3, 1]
    monkeypatch.setenv("TWINFER_THREADS", "many")
    with pytest.raises(twinfer.ArgumentError, match="TWINFER_THREADS"):
        twinfer.backend("reference")
