"""Hybrid layers, 4-bit weights, the LSTM, detection, control flow and variables, against LiteRT."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import twinfer
from support.checking import assert_agrees
from support.control_flow_cases import tflite_accumulator, tflite_model
from support.operands import assert_same_outputs, floats, outputs_of
from support.tflite_layers import LAYERS, detector
from support.tflite_models import run_litert
from twinfer.importers.from_tflite.reader import read_tflite


@pytest.fixture
def load(tmp_path):
    def from_content(content, backend="reference", **settings):
        (tmp_path / "m.tflite").write_bytes(content)
        return twinfer.load(tmp_path / "m.tflite", backend, **settings)

    return from_content


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_equals_litert(name):
    content, inputs = LAYERS[name]()
    actual = outputs_of(read_tflite(content, {}), inputs)
    assert_same_outputs(actual, run_litert(content, inputs), rtol=2e-6, atol=2e-6)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["dense", "convolution, by channel", "lstm", "detector", "detector, by class"]
)
def test_check_agrees_on_a_layer(name, main_device):
    content, inputs = LAYERS[name]()
    assert_agrees(read_tflite(content, {}), main_device, inputs)


def test_rows_past_the_detections_are_zero(load):
    """LiteRT leaves them as they were."""
    content, inputs = detector(nms_score_threshold=0.98)
    actual, expected = load(content).run(inputs), run_litert(content, inputs)
    (count,) = expected.pop("count").astype(int)
    assert 0 < count == actual["count"] < 8
    for name, rows in expected.items():
        assert actual[name][:, :count] == pytest.approx(rows[:, :count], abs=1e-6)
        assert not actual[name][:, count:].any()


def test_a_detector_names_the_option_that_it_lacks(load):
    with pytest.raises(twinfer.ModelError, match="option y_scale is missing"):
        load(detector()[0].replace(b"y_scale", b"y_scalf"))


def test_each_call_takes_its_own_trips_and_branch(load):
    model = load(content := tflite_model())
    for x in 7, 5, 100, 7:
        assert_same_outputs(model.run({"x": floats(x)}), run_litert(content, {"x": floats(x)}))


def test_a_loop_that_does_not_end_is_refused(load):
    model = load(tflite_model(), limits=twinfer.Limits(max_trips=20))
    with pytest.raises(twinfer.ModelError, match="node 'grown', the model needs max_trips=21"):
        model.run({"x": floats(-1)})
    assert model.run({"x": floats(7)})["y"].tolist() == [55]


def test_what_a_subgraph_lacks_is_named(load):
    with pytest.raises(twinfer.UnsupportedError, match=r"WHILE \(its subgraph needs ATAN2\)"):
        load(tflite_model(body="ATAN2")).run({"x": floats(1)})


def invocations(content, calls):
    """What one interpreter of LiteRT gives for each call in turn."""
    interpreter = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    for inputs in calls:
        for entry in interpreter.get_input_details():
            interpreter.set_tensor(entry["index"], inputs[entry["name"]])
        interpreter.invoke()
        yield {
            y["name"]: interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()
        }


ADDITIONS = [{"x": floats(1, 2), "keeps": np.array([keeps])} for keeps in (True, False, True, True)]


@pytest.mark.parametrize("backend", ["reference", pytest.param("opencl", marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["resource", "lstm"])
def test_a_sequence_keeps_the_variables_and_a_run_does_not(kind, backend, load):
    content, calls = tflite_accumulator(), ADDITIONS
    if kind == "lstm":
        content, inputs = LAYERS["lstm"]()
        calls = [inputs] * 3
    model, expected = load(content, backend), list(invocations(content, calls))
    assert not np.allclose(expected[0]["y"], expected[-1]["y"])
    sequence = model.sequence()
    for inputs, outputs in zip(calls, expected):
        assert_same_outputs(sequence.run(inputs), outputs, atol=2e-6)
        assert_same_outputs(model.run(calls[0]), expected[0], atol=2e-6)


def test_a_variable_that_is_given_has_its_last_value_returned(load):
    inputs = {**ADDITIONS[0], "variable/total": floats(5, 6)}
    assert load(tflite_accumulator()).run(inputs)["variable/total/updated"].tolist() == [6, 8]


def test_a_variable_without_a_value_is_named(load):
    with pytest.raises(twinfer.ModelError, match="'variable/total' has not been given a value"):
        load(tflite_accumulator(initialised=False))
