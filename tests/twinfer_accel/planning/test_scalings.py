"""Gains and offsets for each channel run in the step before them."""

import numpy as np
import pytest

from support.checking import Sketch, assert_agrees
from twinfer import DataLayout, ops

pytestmark = pytest.mark.full


def floats(s, *shape):
    return s.constant(s.random.standard_normal(shape, np.float32))


@pytest.mark.parametrize("layout", [DataLayout.NHWC, DataLayout.NCHW])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_convolution_that_only_scales_joins_an_epilogue(layout, has_bias, device):
    s = Sketch()
    x = s.x(*layout.pack(2, 5, (6, 7)))
    y = s.f("tanh", s.add(ops.Conv(ops.Window((3, 3)), 1, layout), x, floats(s, 12, 5, 3, 3)))
    scaling = ops.Conv(ops.Window((1, 1)), 12, layout)
    y = s.add(scaling, y, floats(s, 12, 1, 1, 1), *[floats(s, 12)] * has_bias)
    labels = [step.label for step in assert_agrees(s.done(y), device).plan.steps]
    assert any("Conv+Tanh+BatchNorm" in label for label in labels)


def test_a_vector_is_computed_before_the_product_that_it_scales(require_device):
    s = Sketch()
    product = s.add(ops.MatMul(), s.x(9, 20), floats(s, 20, 24))
    y = s.f("mul", product, s.f("mul", s.x(1), floats(s, 24)))
    steps = assert_agrees(s.done(y), require_device("cpu")).plan.steps
    assert "MatMul+Mul" in [step.label for step in steps]


def test_a_few_planes_are_interleaved(require_device):
    s = Sketch()
    planes = s.f("mul", s.x(2, 3, 9, 13), floats(s, 3, 1, 1))
    assert_agrees(s.done(s.add(ops.Transpose((0, 2, 3, 1)), planes)), require_device("cpu"))
