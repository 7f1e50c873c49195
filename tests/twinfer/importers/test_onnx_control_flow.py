"""Branches and loops that the shapes decide."""

import numpy as np
import onnx
import pytest

import twinfer
from support.onnx_models import run_onnxruntime
from support.operands import assert_same_outputs, noise

HEAD = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
BODY = """{
    one = Constant<value_ints = [1]>()
    width = Shape<start = 1>(x)
    is_narrow = Equal(width, one)
    shifted = Exp(x)
    y = If(is_narrow) <
        then_branch = narrow () => (kept) <float gain = {3}> {
            scaled = Mul(shifted, gain)
            kept = If(is_narrow) <
                then_branch = again () => (flat) { flat = Squeeze(scaled, one) },
                else_branch = never () => (same) { same = Squeeze(x, one) }
            >
        },
        else_branch = wide () => (kept) { kept = ReduceMax<keepdims = 0>(x, one) }
    >
}"""
DIRECT = f"{HEAD} direct (float[2, N] x) => (float[2] y) {BODY}"
CALLED = f"""{HEAD} called (float[2, N] x) => (float[2] y) {{
    shifted = Neg(x)
    y = own.Choose(shifted)
}}
<domain: "own", opset_import: ["": 18]> Choose(x) => (y) {BODY}"""


@pytest.mark.parametrize("text", [DIRECT, CALLED], ids=["in the graph", "in a function"])
def test_each_shape_takes_its_own_branch(text):
    proto = onnx.parser.parse_model(text)
    model = twinfer.load(proto, "reference")
    for width in (1, 3):
        inputs = {"x": noise(2, width)}
        assert_same_outputs(model.run(inputs), run_onnxruntime(proto, inputs))


def test_the_trips_of_a_loop_share_their_weights():
    proto = onnx.parser.parse_model(f"""{HEAD} g (float[1, 2] x) => (y) <int64 n = {{9}}> {{
        y = Loop(n, "", x) <body = b (i, c, v) => (c, next)
        <float[3, 2] w = {{1, 2, 3, 4, 5, 6}}> {{
            wide = Gemm<transB = 1>(v, w)
            next = MatMul(wide, w)
        }}>
    }}""")
    assert len(set(map(id, twinfer.read_model(proto).constants.values()))) == 2


def test_a_branch_may_have_external_data(tmp_path):
    proto = onnx.parser.parse_model(DIRECT)
    (gain,) = proto.graph.node[-1].attribute[0].g.initializer
    gain.CopyFrom(onnx.numpy_helper.from_array(np.float32(5), gain.name))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = twinfer.load(tmp_path / "m.onnx", "reference")
    assert model.run({"x": np.zeros((2, 1), "float32")})["y"].tolist() == [5, 5]


@pytest.mark.parametrize(
    ("old", "new", "error", "complaint"),
    [
        ("Mul(shifted, gain)", "Det(x)", twinfer.UnsupportedError, "its branch needs Det"),
        ("Mul(shifted, gain)", "Mul(x, absent)", twinfer.ModelError, "gives 'absent'"),
        ("Mul(shifted, gain)", "Mul(x)", twinfer.ModelError, "If node 'y' is invalid"),
    ],
)
def test_a_refusal_names_its_cause(old, new, error, complaint):
    proto = onnx.parser.parse_model(DIRECT.replace(old, new))
    with pytest.raises(error, match=complaint):
        twinfer.load(proto, "reference", shapes={"x": (2, 1)})
