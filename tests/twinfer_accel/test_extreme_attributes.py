"""Valid nodes whose attributes overflow a kernel's 32-bit indices or are not finite."""

import numpy as np
import pytest
from onnx.helper import make_node

import twinfer
from support.onnx_models import make_model
from support.operands import assert_same_outputs, floats, noise

FAR, NAN, INF = 2**32 + 1, float("nan"), float("inf")
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}
NODES = [
    ("Conv", [noise(3, 4, 2, 2)], {"strides": [FAR, 2**63 - 1]}),
    ("Conv", [noise(3, 4, 1, 2)], {"dilations": [2**63 - 1, 1]}),
    ("Conv", [noise(4, 1, 1, 2)], {"group": 4, "strides": [1, 2**31], "dilations": [FAR, 1]}),
    ("Conv", [noise(3, 4, 2, 2)], {"pads": [2000, 0, 0, 0], "strides": [1000, 1]}),
    ("ConvTranspose", [noise(4, 2, 1, 2)], {"dilations": [2**62, 1]}),
    ("MaxPool", [], {"kernel_shape": [2, 1], "strides": [FAR, 2**31], "dilations": [1, FAR]}),
    ("AveragePool", [], {"kernel_shape": [2, 2], "strides": [2**62, FAR]}),
    ("AveragePool", [], {"kernel_shape": [999, 2], "auto_pad": "SAME_UPPER"}),
    ("Slice", [[1], [2**63 - 1], [2], [2**63 - 1]], {}),
    ("Pad", [[0, 0, 0, 0, 0, 0, 99, 0]], {"mode": "reflect"}),
    ("Clip", [np.float32(INF), np.float32(-INF)], {}),
    ("LeakyRelu", [], {"alpha": INF}),
    ("InstanceNormalization", [noise(4), noise(4)], {"epsilon": NAN}),
    ("BatchNormalization", [np.abs(noise(4))] * 4, {"epsilon": INF}),
    ("Resize", [floats(0, 0, -3e38, 0, 1, 1, 3e38, 1), None, [1, 4, 3, 6]], CROP),
    (
        "Resize",
        [floats(0, 0, 0.5, 0, 1, 1, 3e38, 1), None, [1, 4, 3, 6]],
        {"mode": "cubic", "extrapolation_value": NAN, **CROP},
    ),
]


@pytest.mark.full
def test_the_twins_agree(device):
    nodes, constants = [], {}
    for number, (kind, operands, attributes) in enumerate(NODES):
        names = ["" if x is None else f"c{number}.{i}" for i, x in enumerate(operands)]
        constants |= {name: x for name, x in zip(names, operands) if name}
        nodes.append(make_node(kind, ["x", *names], [f"{kind}{number}"], **attributes))
    inputs = {"x": noise(1, 4, 5, 6)}
    model = make_model(nodes, inputs, [node.output[0] for node in nodes], constants)
    expected = twinfer.load(model, "reference").run(inputs)
    assert_same_outputs(twinfer.load(model, "opencl", device).run(inputs), expected)
