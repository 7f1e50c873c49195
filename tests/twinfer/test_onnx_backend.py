"""The standard backend interface, and what it specialises on."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import twinfer
from support.onnx_models import make_model, single_node
from support.operands import data, floats, noise
from twinfer import onnx_backend
from twinfer.api import specialisations

SHAPE = np.array([2, 3])


def prepare(nodes, inputs, outputs=("y",)):
    return onnx_backend.prepare(make_model(nodes, inputs, outputs), backend="reference")


def test_it_loads_on_first_use():
    script = "import sys, twinfer; assert 'onnx' not in sys.modules; twinfer.onnx_backend.prepare"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not hasattr(twinfer, "tflite_backend")


def test_inputs_and_results_in_each_form(backend):
    model, inputs = single_node("Split", data(4), num_outputs=2, outputs=2)
    prepared, x = onnx_backend.prepare(model, backend=backend), inputs["x0"]
    for given in ([x], (x,), x, inputs):
        results = prepared.run(given)
        np.testing.assert_array_equal(results, x.reshape(2, 2))
        assert results["y1"] is results[1]


@pytest.mark.parametrize("name", ["reference", "opencl"])
def test_the_standard_entry_points(name):
    model, inputs = single_node("Neg", data(3))
    assert onnx_backend.supports_device("CPU", backend=name)
    assert onnx_backend.is_compatible(model, "CPU", backend=name)
    (y,) = onnx_backend.run_model(model, inputs, "CPU", backend=name)
    np.testing.assert_array_equal(y, -inputs["x0"])
    node = make_node("Clip", ["x", "", "high"], ["y"])
    (y,) = onnx_backend.run_node(node, [floats(1, 5), np.float32(2)], "CPU", backend=name)
    assert y.tolist() == [1, 2]


def test_an_absent_device_is_not_supported():
    assert not onnx_backend.supports_device("no such device")


def test_a_shape_is_specialised_on_and_data_is_not():
    prepared = prepare([make_node("Reshape", ["x", "shape"], ["y"])], {"x": [6], "shape": SHAPE})
    shape = SHAPE.copy()
    first = prepared.specialised([noise(6), shape])
    assert prepared.specialised([-noise(6), shape]) is first
    shape[:] = 6, 1
    (y,) = prepared.run([-noise(6), shape])
    np.testing.assert_array_equal(y, -noise(6).reshape(6, 1), strict=True)


def test_an_input_that_is_both_a_shape_and_data_is_computed_on_at_run_time():
    nodes = [
        make_node("Abs", ["shape"], ["positive"]),
        make_node("Reshape", ["x", "positive"], ["y"]),
        make_node("Neg", ["positive"], ["z"]),
    ]
    prepared = prepare(nodes, {"x": [6], "shape": SHAPE}, ["y", "z"])
    y, z = prepared.run([noise(6), -SHAPE])
    assert (y.shape, z.tolist()) == ((2, 3), [-2, -3])
    assert not prepared.specialised([noise(6), -SHAPE]).optimized.network.constants


def test_only_the_most_recent_specialisations_are_kept():
    prepared = prepare([make_node("Relu", ["x"], ["y"])], {"x": ["n"]})
    used, unused = (prepared.specialised(noise(n)) for n in (100, 101))
    for n in range(specialisations.KEPT):
        assert prepared.run(noise(n))[0].shape == (n,)
        assert prepared.specialised(noise(100)) is used
    assert prepared.specialised(noise(101)) is not unused


def test_a_shape_that_follows_from_data_is_followed():
    nodes = [
        make_node("ArgMax", ["x"], ["best"], keepdims=0),
        make_node("ConstantOfShape", ["best"], ["y"], "fill"),
    ]
    prepared = prepare(nodes, {"x": [4, 2]})
    for row in 3, 1:
        assert prepared.run([np.eye(4, dtype=np.float32)[:, [row, 2]]])[0].shape == (row, 2)


@pytest.mark.parametrize("extent", [6, "n"])
def test_what_is_missing_is_told_before_the_inputs_are_known(extent):
    nodes = [
        make_node("Reshape", ["x", "shape"], ["matrix"]),
        make_node("Det", ["matrix"], ["y"], "determinant"),
    ]
    model = make_model(nodes, {"x": [extent], "shape": SHAPE}, ["y"])
    assert not onnx_backend.is_compatible(model, backend="reference")
    with pytest.raises(twinfer.UnsupportedError, match="Det: 'determinant'"):
        onnx_backend.prepare(model, backend="reference")


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ([noise(6)], "1 arrays are given"),
        ({"x": noise(6)}, "'shape' is missing"),
        ([noise(6), floats(2, 3)], "'shape' must be int64"),
    ],
)
def test_inputs_that_do_not_fit(inputs, complaint):
    prepared = prepare([make_node("Reshape", ["x", "shape"], ["y"])], {"x": [6], "shape": SHAPE})
    with pytest.raises(twinfer.BindingError, match=complaint):
        prepared.run(inputs)


def test_an_exotic_input_of_open_shape_is_refused():
    model = make_model([make_node("Identity", ["x"], ["y"])], {"x": ["n"]}, ["y"])
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.COMPLEX64
    with pytest.raises(twinfer.UnsupportedError, match="inputs of type complex64"):
        onnx_backend.prepare(model, backend="reference")
