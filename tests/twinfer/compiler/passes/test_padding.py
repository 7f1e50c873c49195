from dataclasses import replace

import numpy as np
import pytest

from twinfer.compiler.passes import run_passes
from twinfer.graph.network import Node
from twinfer.graph.ops import Conv, ConvTranspose, Pad, PadMode, Softmax, Window
from twinfer.graph.types import DataLayout

DENSE, DEPTHWISE = "fold_pad_into_convolution2d", "fold_pad_into_depthwise_convolution2d"
NONE = (0, 0)
BORDER = Pad((NONE, NONE, (1, 2), (0, 3)))
CONV = Conv(Window((3, 3), pads=((1, 0), (0, 1))))


def padded_conv(b, pad=BORDER, conv=CONV):
    x = b.add(pad, b.input("x", (1, 4, 4, 4)), name="pad")
    depth = conv.layout.unpack(b.types[x].shape)[1] // conv.groups
    weights = np.random.default_rng(0).standard_normal((4, depth, 3, 3), np.float32)
    return b.add(conv, x, b.constant(weights, "w"), name="y")


@pytest.mark.parametrize("layout", DataLayout)
@pytest.mark.parametrize(("name", "groups"), [(DENSE, 1), (DENSE, 2), (DEPTHWISE, 4)])
def test_zeros_add_to_the_padding(b, rewrite, layout, name, groups):
    pad = Pad(layout.pack(NONE, NONE, ((1, 2), (0, 3))))
    result = rewrite(name, padded_conv(b, pad, Conv(CONV.window, groups, layout)))
    folded = Conv(Window((3, 3), pads=((2, 2), (0, 4))), groups, layout)
    assert result.nodes == (Node(folded, ("x", "w"), ("y",), ("pad", "y")),)


@pytest.mark.parametrize(
    ("name", "pad", "conv"),
    [
        (DENSE, replace(BORDER, value=1), CONV),
        (DENSE, replace(BORDER, value=float("nan")), CONV),
        (DENSE, replace(BORDER, mode=PadMode.REFLECT), CONV),
        (DENSE, Pad(((1, 0), NONE, (1, 1), (1, 1))), CONV),
        (DENSE, Pad((NONE, (0, 1), (1, 1), (1, 1))), CONV),
        (DENSE, BORDER, replace(CONV, layout=DataLayout.NHWC)),
        (DENSE, BORDER, ConvTranspose(CONV.window)),
        (DENSE, BORDER, replace(CONV, groups=4)),
        (DEPTHWISE, BORDER, CONV),
    ],
)
def test_other_pads_stay(b, untouched, name, pad, conv):
    assert untouched(name, padded_conv(b, pad, conv))


@pytest.mark.parametrize("as_output", [False, True])
def test_a_pad_with_another_reader_stays(b, untouched, as_output):
    assert untouched(DENSE, padded_conv(b), "pad" if as_output else b.add(Softmax(1), "pad"))


@pytest.mark.parametrize(("value", "nodes"), [(128, 1), (0, 2)])
def test_a_quantized_zero_is_the_zero_point(b, value, nodes):
    x = b.add(replace(BORDER, value=value), b.input("x", (1, 4, 4, 4), "uint8"))
    weights = b.constant(np.ones((4, 4, 3, 3), np.int8))
    b.output(b.add(replace(CONV, zero_point=128), x, weights))
    assert len(run_passes(b.build()).nodes) == nodes
