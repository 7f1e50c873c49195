"""How a file says to call its model: TFLite's signatures and ONNX's optional inputs."""

import pickle

import pytest
from ai_edge_litert.interpreter import Interpreter

import twinfer
from support.onnx_models import with_optional_input
from support.operands import floats
from support.tflite_models import with_signatures
from twinfer import ArgumentError, BindingError, onnx_backend

X = floats(3, -4)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.tflite").write_bytes(with_signatures(decode="NEG", serving_default="ABS"))
    return tmp_path / "m.tflite"


@pytest.mark.parametrize(("signature", "key"), [(None, "serving_default"), ("decode", "decode")])
def test_a_signature_runs_as_in_litert_under_either_name(path, signature, key):
    model = twinfer.load(path, "reference", **{"signature": signature} if signature else {})
    for x in X, floats(1, -2, 5):
        expected = Interpreter(str(path)).get_signature_runner(key)(x=x)["y"].tolist()
        for name in "x", f"{key}_x:0":
            outputs = model.run({name: x})
            assert list(outputs) == [f"{key}_y:0"]
            assert outputs["y"].tolist() == outputs[f"{key}_y:0"].tolist() == expected


def test_without_the_usual_key_the_first_signature_is_the_default(path):
    path.write_bytes(with_signatures(encode="NEG", decode="ABS"))
    network = pickle.loads(pickle.dumps(twinfer.read_model(path, {"x": [5]})))
    assert (network.signature.key, network.signature.left_out) == ("encode", ("decode",))
    assert network.types["encode_x:0"].shape == (5,)
    assert list(twinfer.load(network, "reference").run({"x": [1] * 5})["y"]) == [-1] * 5


def test_mistakes_are_named(path):
    with pytest.raises(ArgumentError, match="no signature 'a'; it has 'decode', 'serving_default'"):
        twinfer.load(path, "reference", signature="a")
    with pytest.raises(ArgumentError, match="only TFLite files have any"):
        twinfer.load(with_optional_input(), "reference", signature="a")
    with pytest.raises(BindingError, match="given twice"):
        twinfer.load(path, "reference").run({"x": X, "serving_default_x:0": X})
    with pytest.raises(KeyError):
        twinfer.load(path, "reference").run({"x": X})["z"]


@pytest.mark.parametrize("shapes", [None, {"x": [2]}])
def test_an_initializer_stands_in_for_an_input_that_is_not_fed(shapes):
    model = twinfer.load(with_optional_input(), "reference", shapes=shapes)
    for fed, expected in [({}, [13, 16]), ({"w": floats(1, 2)}, [4, -2])] * 2:
        assert model.run({"x": X, **fed})["y"].tolist() == expected
    for mistake in {"x": X, "w": floats(1)}, {"x": X, "v": X}, {"w": X}:
        with pytest.raises(BindingError):
            model.run(mistake)


def test_the_standard_interface_feeds_an_optional_input():
    prepared = onnx_backend.prepare(with_optional_input(), backend="reference")
    for inputs in {"x": X, "w": floats(1, 2)}, [X, floats(1, 2)]:
        assert prepared.run(inputs)[0].tolist() == [4, -2]
        assert prepared.run([X])[0].tolist() == [13, 16]
