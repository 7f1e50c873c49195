"""A padded network gives what the import for just its shapes gives, whatever is in the padding."""

import numpy as np
import onnx.parser
import pytest

import twinfer
from support import onnx_cases, transformer_cases
from support.onnx_models import single_node
from support.operands import assert_same_outputs, noise, outputs_of
from twinfer.api.lengths import padded
from twinfer.importers import read_model
from twinfer.importers.lengths import capacities


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    pad = padded.padded_inputs

    def poisoned(padding, types, inputs, variables):
        arrays = pad(padding, types, inputs, variables)
        for name, live in inputs.items():
            arrays[name] = np.full_like(arrays[name], np.nan if live.dtype.kind == "f" else 99)
            arrays[name][tuple(map(slice, live.shape))] = live
        return arrays

    monkeypatch.setattr(padded, "padded_inputs", poisoned)
    monkeypatch.setattr(capacities, "LEAST_CAPACITY", 16)
    monkeypatch.setattr(capacities, "LEAST_CACHE_CAPACITY", 16)


def follows(model, proto, inputs):
    """Asserts that the results are right, and returns the padded call that gave them, if any."""
    shapes = {name: x.shape for name, x in inputs.items()}
    expected = outputs_of(read_model(proto, shapes, inputs=inputs), inputs)
    assert_same_outputs(model.run(inputs), expected, rtol=1e-6, atol=1e-6)
    return model._latest if isinstance(model._latest, padded.PaddedCall) else None


@pytest.mark.full
def test_every_operator_with_its_dimensions_open():
    nodes = [(single_node, entry) for entry in onnx_cases.CASES]
    nodes += [(transformer_cases.transformer_node, entry) for entry in transformer_cases.CASES]
    followed = set()
    for build, (kind, operands, attributes) in ((build, x.values) for build, x in nodes):
        proto, inputs = build(kind, *operands, **attributes)
        for entry in proto.graph.input:
            for dimension in entry.type.tensor_type.shape.dim:
                dimension.dim_param = "open"
        if follows(twinfer.load(proto, "reference"), proto, inputs):
            followed.add(kind)
    assert followed >= {"ArgMax", "Concat", "Einsum", "LayerNormalization", "Pad", "Slice", "Trilu"}


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat <axis = 1> (x, z, x)",
        "s = Constant <value_ints = [-1]> () y = Reshape(x, s)",
        "t = Transpose <perm = [0, 2, 1]> (z) p = MatMul(x, t) s = Softmax(p) y = MatMul(s, z)",
        "y = ReduceMean <axes = [1]> (x)",
        "y = ArgMin <axis = 1, select_last_index = 1> (x)",
        "i = Constant <value_ints = [-1, 1]> () y = Gather <axis = 1> (x, i)",
        'p = Constant <value_ints = [0, 2, 0, 0, 1, 0]> () y = Pad <mode = "reflect"> (x, p)',
        """a = Constant <value_ints = [-1]> () b = Constant <value_ints = [-9]> ()
           y = Slice(x, a, b, a, a)""",
        "r = Constant <value_ints = [1, 2, 1]> () y = Tile(x, r)",
        "s = Shape(z) c = Cast <to = 1> (s) y = Div(x, c)",
        """a = Constant <value_ints = [1]> () n = Shape <start = 1, end = 2> (z)
           y = Slice(x, a, n, a)""",
    ],
)
def test_an_import_serves_other_lengths(body):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[2, N, 3] x, float[2, M, 3] z) => (float y) {{ {body} }}
    """)
    model = twinfer.load(proto, "reference")
    first, second, _ = (
        follows(model, proto, {"x": noise(2, n, 3), "z": noise(2, m, 3)})
        for n, m in ((5, 4), (6, 3), (3, 17))
    )
    assert first.model is second.model


def test_a_missing_batch_axis_gets_advice_after_a_padded_run():
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[1, T] x) => (float[1, T] y) { y = Relu(x) }
    """)
    model, x = twinfer.load(proto, "reference"), np.ones((1, 5), np.float32)
    assert follows(model, proto, {"x": x})
    with pytest.raises(twinfer.BindingError, match="add the batch axis"):
        model.run({"x": x[0]})
