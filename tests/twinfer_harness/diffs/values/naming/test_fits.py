"""`fits` on float32 outputs, where only the likeness to a replica can name an arithmetic."""

import numpy as np
import pytest
from onnx.helper import make_node

from support.onnx_models import make_model
from twinfer_harness.compare import compare
from twinfer_harness.diffs.values.naming.likeness import bits_against_chance
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def halved(x):
    return x.astype(np.float16).astype(np.float32)


def residual_blocks(weights, x, store=np.asarray, factor=lambda layer, x: x):
    """A model of 1×1 convolutions, and its dump."""
    nodes, y = [], x[0].reshape(len(x[0]), -1)
    for i, w in enumerate(weights):
        nodes.append(make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"]))
        nodes.append(make_node("Add", [f"x{i}", f"c{i}"], [f"x{i + 1}"]))
        y = store(y) if i else y
        y = y + factor(i, w) @ factor(i, y)
    constants = {f"w{i}": w[..., None, None] for i, w in enumerate(weights)}
    output = f"x{len(weights)}"
    return make_model(nodes, {"x0": x}, [output], constants), {"x0": x, output: y.reshape(x.shape)}


HALF_WEIGHTS = [halved(normal(16, 16, seed=i) / 8) for i in range(8)]
IMAGE = normal(1, 16, 8, 8)


@pytest.mark.parametrize("spared", [1, 3])
def test_tf32_is_named_although_the_first_layers_are_spared_and_the_weights_are_halves(spared):
    def factor(layer, x):
        return x if layer < spared else halved(x)

    assert compare(*residual_blocks(HALF_WEIGHTS, IMAGE, factor=factor)).fits == "tf32"


def test_half_storage_that_no_replica_follows_is_told_from_tf32_by_its_size():
    weights = [normal(16, 16, seed=i) / 30 for i in range(8)]
    model, dump = residual_blocks(
        weights,
        normal(1, 16, 32, 32),
        lambda y: halved(y * 1.1) / np.float32(1.1),
        lambda _, x: halved(x),
    )
    assert compare(model, dump).fits == "float16"


def test_half_precision_is_named_where_nothing_is_fused_and_only_the_output_is_float32():
    nodes, constants, x = [], {}, normal(4, 32)
    y = halved(x)
    for i in range(5):
        w, b = constants[f"w{i}"], constants[f"b{i}"] = (
            normal(32, 32, seed=i) / 6,
            normal(32, seed=i),
        )
        nodes.append(make_node("MatMul", [f"x{i}", f"w{i}"], [f"m{i}"]))
        nodes.append(make_node("Add", [f"m{i}", f"b{i}"], [f"x{i + 1}"]))
        y = halved(halved(y) @ halved(w)) + halved(b)
    model = make_model(nodes, {"x0": x}, ["x5"], constants)
    assert compare(model, {"x0": x, "x5": y}).fits == "float16"


@pytest.mark.parametrize("gain", [1.1, 1.3, 1.7, 1.9])
def test_noise_of_the_very_form_of_rounding_is_not_named(gain):
    def factor(layer, x):
        return halved(x * np.float32(gain)) / np.float32(gain)

    result = compare(*residual_blocks(HALF_WEIGHTS, IMAGE, factor=factor))
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)


@pytest.mark.parametrize("scale", [0.01, 1 / 64], ids=["any scale", "steps that are halves"])
def test_tipped_steps_of_a_quantiser_are_no_mark_of_half_precision(scale):
    x = np.float32(np.rint(normal(40, 50) * 30) * scale * 1.01)
    # Just below ties, on the side from which rounding to half precision takes them across.
    ties = (np.arange(60, 120) + 0.499) * scale * 1.01
    x[0, :4] = [tie for tie in ties if halved(tie) / 1.01 / scale % 1 > 0.51][:4]
    nodes = [
        make_node("MatMul", ["x", "w"], ["p"]),
        make_node("QuantizeLinear", ["p", "scale", "zero"], ["q"]),
        make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"]),
    ]
    w = np.eye(50, dtype=np.float32) / np.float32(1.01)
    constants = {"w": w, "scale": np.float32(scale), "zero": np.int8(0)}
    y = np.float32(np.rint(x @ w / scale).clip(-128, 127)) * np.float32(scale)
    model = make_model(nodes, {"x": x}, ["y"], constants)
    assert compare(model, {"x": x, "y": y}).verdict is Verdict.AGREE
    y[0, :4] += np.float32(scale)
    result = compare(model, {"x": x, "y": y})
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)


def test_an_inner_tensor_names_what_one_number_cannot():
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("MatMul", ["h", "v"], ["y"])]
    x, w, v = normal(1, 64), normal(64, 64), normal(64, 1)
    model = make_model(nodes, {"x": x}, ["y"], {"w": w, "v": v})
    h = halved(x) @ halved(w)
    dump = {"x": x, "y": halved(h) @ halved(v)}
    result = compare(model, dump)
    assert (result.verdict, result.fits, result.tensors_to_add) == (Verdict.DISAGREE, None, ["h"])
    assert compare(model, dump | {"h": h}).fits == "tf32"


@pytest.mark.parametrize("size", [3, 10, 300])
def test_unrelated_errors_reach_a_number_of_bits_no_more_often_than_it_says(size):
    random = np.random.default_rng(size)
    form = random.standard_normal((size, size)) / np.arange(1, size + 1)[:, None] ** 1.5
    draws = (random.standard_normal((16, size)) @ form for _ in range(1000))
    bits = np.array([bits_against_chance(x[0], x[1], x[2:10], x[10:]) for x in draws])
    for level in 3, 6:
        assert np.mean(bits > level) < 2.0**-level
