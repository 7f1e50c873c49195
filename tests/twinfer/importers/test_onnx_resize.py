"""Resize and Upsample, against ONNX Runtime."""

from fractions import Fraction

import numpy as np
import pytest

from support.onnx_models import run_onnxruntime, single_node
from support.operands import Input, assert_same_outputs, data, floats, outputs_of
from twinfer.graph import ops
from twinfer.importers import read_model
from twinfer.importers.recipes.resampling import intended_ratio

X = data(1, 2, 7, 10)
MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
TARGETS = [
    (floats(1, 1, 2, 1.5), None),
    (floats(1, 1, 0.6, 0.7), None),
    (None, [1, 2, 1, 13]),
    (None, [1, 2, 4, 10]),
]


def agree(*operands, kind="Resize", **attributes):
    model, inputs = single_node(kind, *operands, **attributes)
    network = read_model(model)
    assert_same_outputs(outputs_of(network, inputs), run_onnxruntime(model, inputs))
    return network


@pytest.mark.parametrize("coordinates", MODES)
@pytest.mark.parametrize(
    "attributes",
    [
        *({"nearest_mode": rounding} for rounding in ROUNDINGS),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
    ],
    ids=str,
)
def test_every_coordinate_mode(coordinates, attributes):
    for scales, sizes in TARGETS:
        agree(X, None, scales, sizes, coordinate_transformation_mode=coordinates, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("sizes", [[5, 6], [1, 4]])
def test_crop_and_resize(mode, sizes):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    agree(X, floats(0.2, -0.3, 0.9, 1.2), None, sizes, axes=[2, 3], mode=mode, **crop)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_axes_and_aspect_ratio(policy, mode):
    agree(X, None, None, [15, 4], axes=[3, 2], keep_aspect_ratio_policy=policy, mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_opsets(mode):
    empty = floats()
    agree(X, kind="Upsample", scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    agree(X, floats(1, 1, 3, 2.5), kind="Upsample", mode=mode, opset=9)
    agree(X, floats(1, 1, 0.6, 1.7), mode=mode, opset=10)
    agree(X, empty, empty, [1, 2, 9, 4], mode=mode, opset=11)
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    agree(X, empty, floats(1, 1, 2, 0.5), mode=mode, opset=11, **shifted)


def test_other_ranks_and_types():
    agree(data(1, 2, 3, 4, 5), None, floats(1, 1, 2, 0.5, 1.4), mode="linear")
    agree(data(1, 4, 5, 3), None, floats(1, 2, 2, 1), mode="linear")
    agree(Input(np.arange(5, dtype=np.int32)), None, floats(2.2))


@pytest.mark.parametrize("coordinates", MODES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_neighbours_follow_float32_arithmetic(coordinates, rounding):
    attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    for extents, sizes in [((6, 14), (74, 46)), ((26, 20), (22, 6)), ((2, 21), (82, 27))]:
        agree(data(1, 1, *extents), None, None, [1, 1, *sizes], **attributes)


def test_only_an_axis_that_float32_misplaces_becomes_a_gather():
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    network = agree(data(1, 1, 4, 7), None, None, [1, 1, 8, 9], **attributes)
    assert [type(node.op) for node in network.nodes] == [ops.Resize]
    network = agree(data(1, 1, 4, 14), None, None, [1, 1, 8, 16], **attributes)
    assert [type(node.op) for node in network.nodes] == [ops.Gather, ops.Resize]


@pytest.mark.parametrize("ratio", ["3/5", "1/3", "2", "0", "-3/10", "513/33", "1080/1919"])
def test_the_intended_ratio_is_recovered(ratio):
    assert intended_ratio(float(np.float32(float(Fraction(ratio))))) == Fraction(ratio)
