"""`load` and `Model.run`."""

import gc
import weakref

import numpy as np
import onnx
import pytest

import twinfer
from support.command_line import save_model
from twinfer.backends.weights import bytes_held
from twinfer.importers import sources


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
    for count in *range(1, 13), 1, 5:
        result = model.run(images(count))["third.out"]
        assert result.shape == model.outputs["third.out"].shape == (count, 5, 6, 5)
        assert compiled.setdefault(count, model.compiled) is model.compiled
    np.testing.assert_array_equal(model.run(images(2))["third.out"], result[:2])
    assert model.compiled is compiled[2]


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
    proto.graph.node[1].op_type = "Det"
    with pytest.raises(twinfer.UnsupportedError, match="Det"):
        twinfer.load(proto, "reference")


def test_a_model_does_not_read_its_file_again(open_model):
    expected = twinfer.load(open_model, "reference").run(images(2))
    model = twinfer.load(open_model, "reference")
    model.run(images(1))
    save_model(open_model, "N", names=("a", "b", "c"))
    np.testing.assert_equal(model.run(images(2)), expected)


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


@pytest.mark.parametrize("shapes", [None, {"x": (1, 3, 6, 5)}])
def test_fixed_shapes_keep_neither_the_file_nor_the_imported_network(shapes, tmp_path, monkeypatch):
    made = []

    def open_model(*given, **named):
        def read(shapes):
            made.append(weakref.ref(network := sources.open_model(*given, **named)(shapes)))
            return network

        made.append(weakref.ref(read))
        return read

    monkeypatch.setattr("twinfer.api.model.open_model", open_model)
    path = save_model(tmp_path / "m.onnx", "N" if shapes else 1)
    model = twinfer.load(path, "reference", shapes=shapes)
    gc.collect()
    assert [x() for x in made] == [None, None]
    assert model.run(images(1))["third.out"].shape == (1, 5, 6, 5)


def test_shapes_and_resident_runs_share_one_copy_of_the_weights(open_model, backend):
    model, compiled, results = twinfer.load(open_model, backend), [], {}
    for count in 2, 3:
        results[count] = model.run(images(count))
        compiled.append(model.compiled)
    weights = [x.optimized.weights for x in compiled]
    held = bytes_held(weights)
    assert 0 < held < 1.5 * bytes_held(weights[:1])
    model.on_device().run()
    assert bytes_held(weights) == held
    for count in 2, 3, 2, 3, 2, 3:
        np.testing.assert_equal(model.run(images(count)), results[count])


def test_shapes_share_one_working_memory(open_model, monkeypatch):
    backend, live = twinfer.backend("reference"), weakref.WeakSet()
    create = backend.create_buffer
    monkeypatch.setattr(backend, "create_buffer", lambda n: (live.add(x := create(n)), x)[1])
    model = twinfer.load(open_model, backend)
    for count in 1, 3, 2, 1, 3:
        model.run(images(count))
    assert [buffer.size for buffer in live] == [model.compiled.plan.arena_size]


def test_the_shapes_that_are_kept_are_bounded_by_bytes(open_model, monkeypatch):
    monkeypatch.setattr("twinfer.api.shapes._KEPT_BYTES", 0)
    model, compiled = twinfer.load(open_model, "reference"), {}
    for count in 1, 2, 1, 3:
        model.run(images(count))
        compiled[count] = weakref.ref(model.compiled)
    gc.collect()
    assert [count for count, x in compiled.items() if x()] == [1, 3]
