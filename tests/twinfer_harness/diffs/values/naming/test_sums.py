"""`fits` for other ways to sum, in models so deep that a fault looks like noise at the end."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import twinfer
from support.onnx_models import make_model
from twinfer_harness.compare import compare
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def halved(x):
    return x.astype(np.float16).astype(np.float32)


def dense_layers(product, terms=1024, noise=0.0):
    """Three layers in half precision, and their dump. `noise` is a fault of the first."""
    x, weights = normal(8, terms), [normal(terms, terms, seed=i) / terms**0.5 for i in range(3)]
    y, nodes = halved(x), []
    for i, w in enumerate(weights):
        nodes.append(make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]))
        y = halved(product(y, halved(w)) + (i == 0) * noise * normal(8, terms, seed=9))
    constants = {f"w{i}": w for i, w in enumerate(weights)}
    return make_model(nodes, {"x0": x}, ["x3"], constants), {"x0": x, "x3": y}


@pytest.mark.parametrize("block", [1, 16])
def test_half_sums_are_named_after_several_layers(block):
    def product(x, w):
        total = np.zeros_like(x)
        for k in range(0, len(w), block):
            total = halved(total + x[:, k : k + block] @ w[k : k + block])
        return total

    assert compare(*dense_layers(product)).fits == "float16-sums"


def test_a_fault_as_large_as_half_sums_is_not_taken_for_them():
    result = compare(*dense_layers(np.matmul, noise=0.007), arithmetic="float16")
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)
    assert "float16-sums or coarser rounding can be as large" in result.findings[0].pattern


def test_weights_in_bytes_are_not_taken_for_half_sums_after_one_product():
    x, w = halved(normal(16, 2048)), normal(2048, 64) / 45
    step = np.abs(w).max(0) / 127
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w})
    result = compare(
        model, {"x": x, "y": halved(x @ np.rint(w / step) * step)}, arithmetic="float16"
    )
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)


@pytest.mark.parametrize("operator", ["MatMul", "ReduceSum"])
def test_half_sums_of_positive_terms_lose_the_small_ones_and_still_agree(operator):
    x = halved(np.abs(normal(32, 2048)))
    other = np.ones((2048, 1), np.float32) if operator == "MatMul" else np.array([1])
    model = make_model([make_node(operator, ["x", "k"], ["y"])], {"x": x}, ["y"], {"k": other})
    dump = {"x": x, "y": np.cumsum(x, 1, np.float16)[:, -1:].astype(np.float32)}
    assert compare(model, dump, arithmetic="float16-sums").verdict is Verdict.AGREE
    assert compare(model, dump, arithmetic="float16").fits == "float16-sums"


def convolutions(depth):
    weights = {f"w{i}": normal(32, 32, 3, 3, seed=i) / 12 for i in range(depth)}
    nodes = []
    for i in range(depth):
        nodes.append(make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], pads=[1] * 4))
        nodes.append(make_node("Relu", [f"c{i}"], [f"x{i + 1}"]))
    inputs = {"x0": normal(1, 32, 32, 32)}
    return make_model(nodes, inputs, [f"x{depth}"], weights), inputs


@pytest.mark.parametrize("by_tap", [False, True])
def test_half_sums_of_convolutions_are_named_in_either_order(by_tap):
    model, inputs = convolutions(3)
    terms = sorted(np.ndindex(32, 3, 3), key=lambda term: term[1:] if by_tap else term)
    y = halved(inputs["x0"][0])
    for weights in map(numpy_helper.to_array, model.graph.initializer):
        padded, y = np.pad(y, ((0, 0), (1, 1), (1, 1))), np.zeros_like(y)
        for c, i, j in terms:
            y = halved(y + halved(weights[:, c, i, j, None, None]) * padded[c, i:, j:][:32, :32])
        y = y.clip(0)
    assert compare(model, inputs | {"x3": y[None]}).fits == "float16-sums"


@pytest.mark.parametrize("depth", [2, 5])
def test_winograds_method_is_named_by_its_tiles(depth):
    model, inputs = convolutions(depth)
    dump = inputs | dict(twinfer.load(model, "opencl").run(inputs))
    assert compare(model, dump).fits == "float32+winograd"


def test_one_convolution_by_winograds_method_agrees_although_its_errors_are_uneven():
    model, inputs = convolutions(1)
    dump = inputs | dict(twinfer.load(model, "opencl").run(inputs))
    assert compare(model, dump, arithmetic="float32+winograd").verdict is Verdict.AGREE


def test_a_fault_as_large_as_winograds_errors_is_not_taken_for_them():
    model, inputs = convolutions(5)
    noisy = {"x0": inputs["x0"] + 3e-6 * normal(1, 32, 32, 32, seed=1)}
    result = compare(model, inputs | dict(twinfer.load(model, "reference").run(noisy)))
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)
    assert "float32+winograd or coarser rounding can be as large" in result.findings[0].pattern
