"""External data must lie inside the model's folder, and be what the model says."""

import os

import pytest
from ai_edge_litert.schema_py_generated import ExternalBufferGroupT, ExternalBufferT
from onnx import TensorProto
from onnx.helper import make_node

from support.onnx_models import make_model
from support.operands import floats
from support.tflite_models import TfliteWriter
from twinfer import ModelError, importers, read_model
from twinfer.importers import Limits
from twinfer.importers.sources import open_model

WEIGHTS = floats(1, 2, 3, 4).tobytes()


@pytest.fixture
def folder(tmp_path):
    """The model's folder. It holds weights, and so does the one around it."""
    own = tmp_path / "mes modèles"
    (own / "inner").mkdir(parents=True)
    for path in own / "weights", own / "inner" / "é w", tmp_path / "outside":
        path.write_bytes(WEIGHTS)
    (own / "link").symlink_to("weights")
    (own / "leak").symlink_to("../outside")
    (own / "up").symlink_to("..")
    (own / "loop").symlink_to("loop")
    (own / "pointer").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    os.mkfifo(own / "pipe")
    return own


def save(folder, in_node=False, dims=(2,), **entries):
    tensor = TensorProto(name="w", dims=dims, data_type=TensorProto.FLOAT, data_location="EXTERNAL")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    nodes = [make_node("Constant", [], ["w"], value=tensor)] if in_node else []
    model = make_model(nodes, {}, ["w"])
    model.graph.initializer.extend([] if in_node else [tensor])
    (folder / "Model.ONNX").write_bytes(model.SerializeToString())
    return folder / "Model.ONNX"


@pytest.mark.parametrize("in_node", [False, True])
@pytest.mark.parametrize("location", ["weights", "./weights", "inner/é w", "link"])
def test_data_inside_the_folder_is_read(folder, location, in_node):
    network = read_model(save(folder, in_node, location=location, offset=4, length=8))
    assert network.constants["w"].tolist() == [2, 3]


@pytest.mark.parametrize("in_node", [False, True])
@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../outside"}, "stay inside"),
        ({"location": "inner/../../outside"}, "stay inside"),
        ({"location": "..\\outside"}, "stay inside"),
        ({"location": "leak"}, "symbolic link leads out"),
        ({"location": "up/outside"}, "symbolic link leads out"),
        ({"location": "loop"}, "cannot be read"),
        ({"location": "a\0b"}, "cannot be read"),
        ({"location": "absent"}, "no such file"),
        ({"location": "inner"}, "directory"),
        ({"location": "pipe"}, "not a regular file"),
        ({"location": "pointer"}, "git lfs pull"),
        ({}, "names no file"),
        ({"location": "weights", "offset": 12}, "truncated: it has 16 bytes, not 20"),
        ({"location": "weights", "offset": -4}, "not a count of bytes"),
        ({"location": "weights", "length": 2**40}, "the tensor has 8 bytes"),
    ],
)
def test_other_data_is_refused(folder, entries, cause, in_node):
    with pytest.raises(ModelError, match=f"external data .* of 'w': .*{cause}"):
        read_model(save(folder, in_node, **entries))


def test_an_absolute_path_is_refused(folder):
    with pytest.raises(ModelError, match="must be relative"):
        read_model(save(folder, location=folder.parent / "outside"))


def test_a_cache_may_link_the_model_and_its_data_to_one_folder(folder, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(save(folder, location="model.data"))
    (snapshot / "model.data").symlink_to(folder / "weights")
    assert read_model(snapshot / "model.onnx").constants["w"].tolist() == [1, 2]


def test_the_size_is_checked_before_the_file_is_opened(folder):
    with pytest.raises(ModelError, match="max_tensor_bytes=8"):
        read_model(save(folder, location="absent"), limits=Limits(max_tensor_bytes=7))


def test_a_length_of_zero_is_not_stated(folder):
    network = read_model(save(folder, location="weights", offset=8, length=0))
    assert network.constants["w"].tolist() == [3, 4]


def test_an_empty_tensor_needs_no_file(folder):
    network = read_model(save(folder, dims=[0], location="absent", length=0))
    assert network.constants["w"].shape == (0,)


def save_tflite(folder, location="inner/é w", number=7, length=8):
    writer = TfliteWriter()
    writer.model.externalBufferGroups = [ExternalBufferGroupT(), ExternalBufferGroupT(location)]
    writer.model.externalBuffers = [ExternalBufferT(id=7, group=1, offset=4, length=length)]
    writer.operator("NEG", [writer.tensor("w", [2], externalBuffer=number)], [writer.tensor("y")])
    (folder / "model.tflite").write_bytes(writer.finish(1))
    return folder / "model.tflite"


def test_tflite_external_buffers_are_read(folder):
    assert read_model(save_tflite(folder)).constants["y"].tolist() == [-2, -3]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": "../outside"}, "stay inside"),
        ({"location": "leak"}, "symbolic link leads out"),
        ({"location": "absent"}, "'absent' of 'w': there is no such file"),
        ({"number": 8}, "no external buffer 8"),
        ({"length": 4}, "has 8 bytes, but its data has 4"),
        ({"length": 2**40}, "max_total_bytes"),
    ],
)
def test_other_tflite_buffers_are_refused(folder, fields, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(save_tflite(folder, **fields))


@pytest.mark.parametrize("in_node", [False, True])
def test_model_files_lists_external_data(folder, in_node):
    for path in save(folder, in_node, location="inner/é w"), save_tflite(folder):
        assert importers.model_files(str(path)) == [path, folder / "inner/é w"]


def test_model_files_leaves_complaints_to_loading(folder):
    (folder / "text").write_text("a location")
    (folder / "cut").write_bytes(save_tflite(folder).read_bytes()[:40])
    for name in "absent", "inner", "pipe", "text", "cut":
        assert importers.model_files(folder / name) == [folder / name]
    assert importers.model_files("zoo:resnet50") == []


def test_tflite_external_buffers_are_read_once_for_every_shape(folder):
    read = open_model(save_tflite(folder))
    read({})
    (folder / "inner/é w").unlink()
    assert read({}).constants["y"].tolist() == [-2, -3]
