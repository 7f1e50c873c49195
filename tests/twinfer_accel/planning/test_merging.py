"""A depthwise convolution within the pointwise one that reads it."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from twinfer import DataLayout, ops
from twinfer.compiler.options import options_for
from twinfer.compiler.pipeline import make_plan
from twinfer_accel.planning.fusion import OpenCLFusion

SAME = ((1, 1), (1, 1))


@pytest.fixture(autouse=True)
def merge_wherever_possible(monkeypatch):
    monkeypatch.setattr(OpenCLFusion, "_device_merges", lambda *_: True)


def convolutions_per_step(network, device):
    backends = [twinfer.backend("opencl", device)]
    plan = make_plan(
        twinfer.optimize(network, backends, options=options_for(backends)), builds=False
    )
    counts = (sum(isinstance(node.op, ops.Conv) for node in step.nodes) for step in plan.steps)
    return sorted(filter(None, counts))


def depthwise(s, x, kernel=(3, 3), **window):
    channels = s.types[x].shape[-1]
    return s.conv(x, channels, kernel, groups=channels, **{"pads": SAME} | window)


def separable():
    s = Sketch()
    x = s.x(2, 7, 11, 19)
    y = depthwise(s, x)
    hard_swish = s.f("mul", y, s.f("clamp", s.f("add", y, s.w(19)), parameters=(0, 1)))
    residual = s.f("add", s.conv(hard_swish, 19, (1, 1)), x)
    strided = s.relu(depthwise(s, residual, (5, 3), strides=(2, 2), dilations=(1, 2)))
    return s.done(s.conv(strided, 27, (1, 1)))


def quantized():
    s = Sketch()
    x = s.x(1, 6, 7, 10, dtype="int8")
    for window, groups, zero in (ops.Window((3, 3), pads=SAME), 10, 5), (ops.Window((1, 1)), 1, -3):
        weights = s.w(10, 10 // groups, *window.kernel, dtype="int8")
        op = ops.Conv(window, groups, DataLayout.NHWC, zero_point=zero)
        total = s.add(op, x, weights, s.w(10, dtype="int32"))
        scale = s.constant(np.int32(1583594044)), s.constant(np.int32(-8))
        x = s.add(
            ops.Cast(np.dtype("int8")), s.add(ops.Rescale(ops.Rounding.DOUBLE), total, *scale)
        )
    return s.done(x)


@pytest.mark.parametrize(("build", "steps"), [(separable, [2, 2]), (quantized, [2])])
def test_merged_steps_agree(build, steps, device):
    assert convolutions_per_step(build(), device) == steps
    assert_agrees(build(), device)


@pytest.mark.full
def test_merged_steps_agree_at_half_precision(device):
    assert_agrees(separable(), device, options=twinfer.Options(precision="float16"))


@pytest.mark.parametrize(
    "finish",
    [
        lambda s, y: [s.conv(y, 5, (1, 1)), y],
        lambda s, y: [s.conv(s.relu(y), 5, (1, 1)), s.f("neg", y)],
        lambda s, y: [s.f("add", s.conv(y, 8, (1, 1)), y)],
        lambda s, y: [s.conv(y, 5, (1, 1), strides=(2, 2))],
        lambda s, y: [s.conv(y, 5, (1, 2))],
        lambda s, y: [s.conv(y, 4, (1, 1), groups=2)],
        lambda s, y: [s.conv(s.add(ops.Reshape((1, 6, 3, 16)), y), 5, (1, 1))],
    ],
)
def test_nothing_else_is_merged(finish):
    s = Sketch()
    network = s.done(*finish(s, depthwise(s, s.x(1, 6, 6, 8))))
    assert convolutions_per_step(network, "cpu") == [1, 1]
