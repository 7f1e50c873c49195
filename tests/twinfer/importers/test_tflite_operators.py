"""Each TFLite operator and option, against LiteRT's reference kernels."""

import itertools

import pytest
from ai_edge_litert.interpreter import Interpreter

from support.operands import assert_same_outputs, data, noise, outputs_of
from support.tflite_cases import (
    CASES,
    RESIZES,
    mediapipe_model,
)
from support.tflite_models import TfliteWriter, options, run_litert, single_operator
from twinfer.importers import read_model
from twinfer.importers.from_tflite import reader

MEDIAPIPE = "custom operator Convolution2DTransposeBias"


@pytest.fixture
def agree(tmp_path):
    def check(content, inputs):
        path = tmp_path / "model.tflite"
        path.write_bytes(content)
        assert_same_outputs(
            outputs_of(read_model(path, inputs=inputs), inputs), run_litert(content, inputs)
        )

    return check


@pytest.mark.parametrize(("kind", "operands", "settings"), CASES)
def test_operator_matches_litert(agree, kind, operands, settings):
    agree(*single_operator(kind, *operands, **settings))


@pytest.mark.parametrize("unset", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_the_operator_code(agree, unset):
    writer, x = TfliteWriter(), noise(3)
    operands = [writer.input("x", [3]), writer.constant("c", x + 2)]
    writer.operator("MUL", operands, [writer.tensor("y")])
    setattr(writer.model.operatorCodes[0], unset, 0)
    agree(writer.finish(2), {"x": x})


def test_every_operator_has_a_case():
    assert {entry.values[0] for entry in CASES} | {*RESIZES, "DENSIFY", MEDIAPIPE} == {
        *reader.LOWERINGS
    } - {*reader.ON_ANY_OPERANDS}


@pytest.mark.parametrize(
    ("padding", "kernel", "size"), [(1, (2, 3), (8, 18)), (2, (3, 2), (9, 17))]
)
def test_mediapipe_transposed_convolution_matches_xnnpack(tmp_path, padding, kernel, size):
    """LiteRT knows this operator only through its default delegate."""
    content, x = mediapipe_model(padding, kernel, size)
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    (tmp_path / "model.tflite").write_bytes(content)
    actual = outputs_of(read_model(tmp_path / "model.tflite"), {"x": x})
    assert_same_outputs(actual, {"y": interpreter.get_tensor(3)})


@pytest.mark.parametrize("kind", RESIZES)
@pytest.mark.parametrize(
    "fields", [{}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str
)
def test_resize_matches_litert(agree, kind, fields):
    """These sizes include some where a float32 coordinate falls just short of a boundary."""
    sizes = [(1, 13), (46, 82), (22, 6), (23, 47)]
    for extents, size in itertools.product([(14, 2), (26, 1), (14, 27)], sizes):
        table = options(RESIZES[kind], **fields)
        agree(*single_operator(kind, data(1, *extents, 2), list(size), table=table))
