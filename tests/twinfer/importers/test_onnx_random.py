"""Random operators draw at load."""

import numpy as np
import pytest
from onnx import helper

import twinfer
from support.onnx_models import make_model, run_onnxruntime, single_node
from support.operands import data, noise
from twinfer_harness.compare import compare
from twinfer_harness.verdict import Verdict


def drawn(kind, *operands, **attributes):
    model, inputs = single_node(kind, *operands, **attributes)
    return twinfer.load(model, "reference").run(inputs)["y0"]


@pytest.mark.parametrize(
    ("kind", "attributes", "mean", "deviation"),
    [("Normal", {"mean": 3.0, "scale": 2.0}, 3, 2), ("Uniform", {"low": -5.0}, -2, 3**0.5)],
)
def test_the_numbers_have_their_distribution_and_follow_the_seed(kind, attributes, mean, deviation):
    y = drawn(f"Random{kind}", shape=[100, 100], **attributes)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.06)
    np.testing.assert_array_equal(drawn(f"Random{kind}Like", data(100, 100), **attributes), y)
    assert (drawn(f"Random{kind}", shape=[100, 100], seed=1.0, **attributes) != y).all()


def noisy():
    nodes = [helper.make_node("RandomNormalLike", ["x"], [name]) for name in "ab"]
    nodes += [
        helper.make_node("Sub", ["a", "b"], ["c"]),
        helper.make_node("Mul", ["x", "c"], ["y"]),
    ]
    return make_model(nodes, {"x": [9]}, ["y", "a", "b"]), {"x": noise(9)}


def test_two_nodes_draw_apart():
    model, inputs = noisy()
    assert twinfer.load(model, "reference").run(inputs)["y"].all()


def test_compare_takes_the_numbers_from_the_dump():
    model, inputs = noisy()
    dump = inputs | run_onnxruntime(model, inputs)
    assert compare(model, dump).verdict is Verdict.AGREE
    assert compare(model, dump | {"a": dump["b"]}).verdict is Verdict.DISAGREE
    del dump["a"]
    with pytest.raises(twinfer.BindingError, match="lacks the random tensors 'a'"):
        compare(model, dump)


def test_the_standard_interface_refuses_them():
    with pytest.raises(twinfer.UnsupportedError, match="'a' is drawn once"):
        twinfer.onnx_backend.prepare(noisy()[0], backend="reference")
