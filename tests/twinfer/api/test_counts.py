"""One network serves the calls of a model whose lengths depend on data."""

import numpy as np
import onnx.parser
import pytest

import twinfer
from support.command_line import twinfer_command  # noqa: F401
from support.onnx_models import run_onnxruntime
from support.operands import assert_same_outputs, floats, noise, outputs_of
from twinfer.api.lengths import padded
from twinfer.importers.lengths import capacities

CONSTANTS = """<float zero = {0}, float one = {1}, int64[1] first = {0}, int64[1] most = {30},
    int64[1] flat = {-1}, int64[3] signal = {1, 1, -1}, int64[2] column = {-1, 1},
    int64[3] boxed = {1, -1, 4}, float overlap = {0.3}, float[2, 1, 3] taps = {1, 2, 3, 4, 5, 6},
    float[2, 1, 4] wide = {1, 2, 3, 4, 5, 6, 7, 8}>"""
POSITIVE = "m = Greater(x, zero) p = Compress(x, m)"
BODIES = {
    "a mean": f"{POSITIVE} y = ReduceMean(p)",
    "a softmax": f"{POSITIVE} y = Softmax(p)",
    "a scatter": f"{POSITIVE} n = NonZero(m) t = Transpose(n) r = Sqrt(p) y = ScatterND(x, t, r)",
    "two counts": f"{POSITIVE} k = Greater(one, x) q = Compress(x, k) y = Concat <axis = 0> (p, q)",
    "convolutions": f"""{POSITIVE} s = Reshape(p, signal) c = Conv <pads = [2, 1]> (s, taps)
        y = ConvTranspose <strides = [2], pads = [1, 1]> (c, wide)""",
    "a range of floats": f"""{POSITIVE} n = Size(p) e = Cast <to = 1> (n) r = Range(zero, e, one)
        y = Mul(r, p)""",
    "a square, padded flat": f"""{POSITIVE} c = Reshape(p, column) q = Mul(c, p)
        f = Reshape(q, flat) n = Shape(p) e = Concat <axis = 0> (first, n) y = Pad(f, e)""",
    "boxes": """b = Reshape(x, boxed) r = ReduceSum(b, flat) s = Reshape(r, signal)
        y = NonMaxSuppression(b, s, most, overlap, zero)""",
}


def model_of(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[40] x) => (y) {CONSTANTS} {{ {body} }}
    """)


def positive(count):
    """An input with so many elements above zero, in seeded places."""
    signs = np.random.default_rng(count).permutation(40) < count
    return {"x": np.where(signs, 1, -1).astype(np.float32) * (abs(noise(40)) + 0.01)}


@pytest.fixture(autouse=True)
def small_capacities(monkeypatch):
    monkeypatch.setattr(capacities, "LEAST_CAPACITY", 16)


@pytest.mark.parametrize("twin", ["reference", pytest.param("opencl", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", BODIES)
def test_other_counts_need_no_other_network(name, twin):
    proto, compiled = model_of(BODIES[name]), []
    model = twinfer.load(proto, twin)
    for count in 21, 24, 18, 23:
        inputs = positive(count)
        assert_same_outputs(model.run(inputs), run_onnxruntime(proto, inputs), rtol=1e-5, atol=1e-5)
        compiled.append(model.compiled)
    assert len(set(compiled)) == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["a softmax", "a scatter", "two counts", "boxes"])
def test_counts_of_none_one_and_past_the_capacity(name):
    proto, compiled = model_of(BODIES[name]), []
    model = twinfer.load(proto, "reference")
    for count in [5, 0, 1, 17, 40, 2, 16] * 2:
        inputs = positive(count)
        assert_same_outputs(model.run(inputs), run_onnxruntime(proto, inputs), rtol=1e-5, atol=1e-5)
        compiled.append(model.compiled)
    assert set(compiled[7:]) <= set(compiled[:7])


def test_a_count_that_cannot_be_followed_gets_exact_networks():
    proto = model_of(f"{POSITIVE} s = Reshape(p, signal) y = Conv <strides = [2]> (s, taps)")
    model = twinfer.load(proto, "reference")
    for inputs in map(positive, (9, 12)):
        assert_same_outputs(model.run(inputs), run_onnxruntime(proto, inputs))
        assert list(model.compiled.inputs) == ["x"]


def test_random_numbers_do_not_depend_on_the_capacity():
    proto = model_of(f"{POSITIVE} c = Reshape(p, column) q = Mul(c, p) y = RandomNormalLike(q)")
    model = twinfer.load(proto, "reference")
    for inputs in map(positive, (20, 5)):
        exact = outputs_of(twinfer.read_model(proto, inputs=inputs), inputs)
        np.testing.assert_array_equal(model.run(inputs)["y"], exact["y"])
        assert len(model.compiled.inputs) == 2


def test_a_bad_call_does_not_end_the_following():
    model = twinfer.load(model_of(BODIES["a mean"]), "reference")
    with pytest.raises(twinfer.BindingError, match="'x'"):
        model.run({"x": np.arange(40)})
    model.run({"x": floats(*range(40))})
    assert len(model.compiled.inputs) == 2


@pytest.mark.full
def test_check_judges_the_padded_run(twinfer_command, tmp_path, monkeypatch):  # noqa: F811
    onnx.save(model_of(BODIES["convolutions"]), path := tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **positive(21))
    arguments = "check", path, "--input", tmp_path / "x.npz", "--in-process", "--no-bisect"
    ended = twinfer_command(*arguments)
    assert (ended.status, "padded" in ended.out) == (0, True)

    monkeypatch.setattr(padded, "_corner", lambda shape: tuple(slice(-n, None) for n in shape))
    ended = twinfer_command(*arguments)
    assert (ended.status, "with its lengths padded, the loaded" in ended.out) == (1, True)
