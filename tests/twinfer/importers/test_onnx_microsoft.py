"""The operators that ONNX Runtime's quantiser writes in its own domain, against ONNX Runtime."""

import pytest

import twinfer
from support.microsoft_cases import CASES, RESULT, A, B, own_node
from support.onnx_models import run_onnxruntime
from support.operands import assert_same_outputs, data, floats, outputs_of
from twinfer.importers import read_model
from twinfer.importers.from_onnx import microsoft


@pytest.mark.parametrize(("kind", "operands", "attributes"), CASES)
def test_operator_matches_onnxruntime(kind, operands, attributes):
    model, inputs = own_node(kind, *operands, **attributes)
    assert_same_outputs(outputs_of(read_model(model), inputs), run_onnxruntime(model, inputs))


def test_every_operator_has_a_case():
    assert {f"{microsoft.DOMAIN}.{entry.values[0]}" for entry in CASES} == {*microsoft.LOWERINGS}


@pytest.mark.parametrize(
    ("kind", "operands", "attributes", "complaint"),
    [
        ("QLinearAdd", [*A, *B], {}, "operand 6 is missing"),
        ("QLinearSigmoid", [*A, *RESULT, *RESULT], {}, "cannot take 7 operands"),
        ("QLinearConcat", [*RESULT, *A, A[0]], {"axis": 0}, "cannot take 6 operands"),
        ("QLinearConcat", [*RESULT, *A], {}, "'axis' is missing"),
        ("QLinearSigmoid", [A[0], floats(1, 2), None, *RESULT], {}, "cannot be 2 numbers"),
        ("QLinearSigmoid", [data(3), *RESULT, *RESULT], {}, "cannot take a float32 tensor"),
    ],
)
def test_an_invalid_node_is_named(kind, operands, attributes, complaint):
    with pytest.raises(twinfer.ModelError, match=f"{kind} node 'subject'.*{complaint}"):
        read_model(own_node(kind, *operands, **attributes)[0])
