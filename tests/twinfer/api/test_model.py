"""`load` and `Model.run`."""

import gc
import weakref

import numpy as np
import onnx
import pytest

import twinfer
from support.command_line import save_model


def images(count):
    return {"x": np.random.default_rng(0).standard_normal((count, 3, 6, 5)).astype("float32")}


@pytest.fixture
def open_model(tmp_path):
    return save_model(tmp_path / "open.onnx", batch="N")


def test_a_model_follows_the_shapes_that_it_is_run_on(open_model):
    model = twinfer.load(open_model, "reference")
    with pytest.raises(twinfer.ArgumentError, match="open dimension"):
        _ = model.inputs
    compiled = {}
    for count in 1, 2, 3, 1, 4, 5:
        result = model.run(images(count))["third.out"]
        assert result.shape == model.outputs["third.out"].shape == (count, 5, 6, 5)
        assert compiled.setdefault(count, model.compiled) is model.compiled
    np.testing.assert_array_equal(model.run(images(2))["third.out"], result[:2])
    assert model.compiled is not compiled[2]


def test_given_shapes_are_fixed(open_model):
    model = twinfer.load(open_model, "reference", shapes={"x": (2, 3, 6, 5)})
    assert model.inputs == {"x": twinfer.TensorInfo((2, 3, 6, 5), "float32")}
    with pytest.raises(twinfer.BindingError, match=r"must be float32\[2, 3, 6, 5\]"):
        model.run(images(1))


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"y": images(1)["x"]}, "'y'"),
        ({}, "'x'"),
        ({"x": np.zeros((1, 6, 5, 3), "float32")}, "axis 1 is fixed at 3"),
        ({"x": np.zeros((1, 3, 6, 5), "int8")}, "int8"),
        ([images(1)["x"]], "dictionary"),
        ({"x": [[1], [1, 2]]}, "'x' is not an array"),
    ],
)
def test_wrong_inputs_are_named(batch, inputs, complaint, tmp_path):
    model = twinfer.load(save_model(tmp_path / "m.onnx", batch), "reference")
    with pytest.raises(twinfer.BindingError, match=complaint):
        model.run(inputs)


def test_an_open_model_is_refused_at_load_if_it_is_unsupported(open_model):
    proto = onnx.load(open_model)
    proto.graph.node[1].op_type = "NonZero"
    with pytest.raises(twinfer.UnsupportedError, match="NonZero"):
        twinfer.load(proto, "reference")


def test_a_changed_file_is_not_mixed_with_the_loaded_one(open_model):
    model = twinfer.load(open_model, "reference")
    model.run(images(1))
    save_model(open_model, "N", names=("a", "b", "c"))
    assert list(model.run(images(1))) == ["third.out"]
    with pytest.raises(twinfer.ModelError, match="has changed"):
        model.run(images(2))


def test_results_are_the_callers_to_keep(open_model, backend):
    model = twinfer.load(open_model, backend)
    first = model.run(images(1))["third.out"]
    kept = first.copy()
    model.run({"x": -images(1)["x"]})
    np.testing.assert_array_equal(first, kept)


def test_a_model_outlasts_a_change_of_directory_or_of_its_proto(open_model, monkeypatch):
    monkeypatch.chdir(open_model.parent)
    proto = onnx.load(open_model)
    models = [twinfer.load(source, "reference") for source in (open_model.name, proto)]
    monkeypatch.chdir("..")
    proto.Clear()
    np.testing.assert_equal(*(model.run(images(2)) for model in models))


def test_large_weights_are_not_kept_as_imported(open_model, monkeypatch):
    monkeypatch.setattr("twinfer.api.model._KEPT_BYTES", 0)
    read = []

    def read_model(*given, **named):
        network = twinfer.read_model(*given, **named)
        read.append(weakref.ref(network))
        return network

    monkeypatch.setattr("twinfer.api.model.read_model", read_model)
    shapes = {"x": (2, 3, 6, 5)}
    model = twinfer.load(open_model, "reference", shapes=shapes)
    gc.collect()
    assert [network() for network in read] == [None]
    assert str(model.compiled.network) == str(twinfer.read_model(open_model, shapes))
