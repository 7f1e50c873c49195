"""Under `precision="float16"`, a value that half cannot hold is kept in float32, or is an error."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops
from twinfer.numpy_backend.operators import evaluate_network

ONES = np.ones((4, 4), np.float32)


def run(network, backend, **inputs):
    (y,) = twinfer.load(network, backend, precision="float16").run(inputs).values()
    return y


def two_products(dtype="float32"):
    """The inner tensor is four times the input, and the result a sixteenth of it."""
    s = Sketch()
    x, ones = s.input("x", (3, 4), dtype), ONES.astype(dtype)
    inner = s.add(ops.MatMul(), x, s.constant(ones), name="inner", node="first")
    return s.done(s.add(ops.MatMul(), inner, s.constant(ones / 256)))


def test_an_overflow_names_its_tensor_and_the_model_lives_on(backend):
    model = twinfer.load(two_products(), backend, precision="float16")
    largest = np.full((3, 4), 65519 / 4, np.float32)
    for row, sign in (0, 1), (2, -1), (1, 1):
        x = largest.copy()
        x[row] = sign * 65520 / 4
        with pytest.raises(twinfer.HalfOverflowError, match="'first': tensor 'inner' overflows"):
            model.run({"x": x})
        for _ in range(2):
            (y,) = model.run({"x": largest}).values()
            np.testing.assert_allclose(y, largest / 16, rtol=2**-11)


def test_an_infinity_is_no_overflow_and_hides_none(backend):
    x = np.zeros((3, 4), np.float32)
    x[0, 0], x[1, 0] = np.inf, np.nan
    np.testing.assert_array_equal(run(two_products(), backend, x=x)[:, 0], [np.inf, np.nan, 0])
    x[2, 0] = 1e5
    with pytest.raises(twinfer.HalfOverflowError):
        run(two_products(), backend, x=x)


def test_a_float16_model_overflows_to_infinity(backend):
    y = run(two_products("float16"), backend, x=np.full((3, 4), 30000, np.float16))
    assert np.isposinf(y).all()


@pytest.mark.parametrize("size", [65504, 10000])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_fully_masked_row_keeps_its_scores(backend, size, is_given):
    mask = np.array([[0, 0, 1, 1], [1, 1, 1, 1]], np.float32) * -size
    s = Sketch()
    scores = s.add(ops.MatMul(), s.input("x", (2, 4)), s.constant(np.eye(4, dtype=np.float32)))
    masked = s.f("add", scores, s.input("mask", (2, 4)) if is_given else s.constant(mask))
    network = s.done(s.add(ops.Softmax(1), masked))
    inputs = {"x": np.array([[1, 2, 3, 4], [-20, -21, -22, -19]], np.float32)}
    if is_given:
        inputs["mask"] = mask
    (name,) = network.outputs.values()
    expected = evaluate_network(network, inputs)[name]
    np.testing.assert_allclose(run(network, backend, **inputs), expected, atol=2**-11)
