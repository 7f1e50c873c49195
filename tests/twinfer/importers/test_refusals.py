"""Files that are not models, models that are invalid, and models that are not supported."""

import contextlib
import pickle

import numpy as np
import onnx
import pytest
from ai_edge_litert.schema_py_generated import QuantizationParametersT
from onnx import TensorProto
from onnx.helper import make_node

import twinfer
from support.onnx_models import make_model, single_node
from support.operands import Input, data, floats, noise
from support.tflite_models import TfliteWriter, options, single_operator
from twinfer.compiler.pipeline import make_plan
from twinfer.errors import ArgumentError, ModelError, TwinferError, UnsupportedError
from twinfer.importers import read_model

IMAGE = data(1, 2, 4, 2)
SMALL_FILES = {
    "onnx": single_node("Conv", IMAGE, noise(1, 2, 2, 1), pads=[1] * 4)[0].SerializeToString(),
    "tflite": single_operator(
        "CONV_2D", IMAGE, noise(1, 2, 1, 2), table=options("Conv2D", strideH=1, strideW=1)
    )[0],
}


@pytest.fixture
def read_bytes(tmp_path):
    def read(content):
        (tmp_path / "model").write_bytes(content)
        return read_model(tmp_path / "model")

    return read


def refusals(read, source):
    with pytest.raises(UnsupportedError) as caught:
        read(source)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_a_missing_file_or_a_directory(tmp_path):
    with pytest.raises(ModelError, match=r"absent\.onnx: there is no such file"):
        read_model(tmp_path / "absent.onnx")
    with pytest.raises(ModelError, match="is a directory"):
        read_model(tmp_path)
    with pytest.raises(ModelError, match="cannot be read"):
        read_model(tmp_path / ("long" * 100))


def test_a_source_of_another_type():
    with pytest.raises(ArgumentError, match="not bytes"):
        read_model(SMALL_FILES["onnx"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"just some text\n", "not an ONNX or TFLite model"),
        (b"\x89PNG\r\n\x1a\n" + bytes(64), "not an ONNX or TFLite model"),
        (b"\x08\x07", "not an ONNX or TFLite model"),
        (b"\xff\xff\xff\x7fTFL3", "truncated or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html>\n<html>", "an HTML page"),
        (b"<html><title>Sign in</title>", "an HTML page"),
        (b'{"error": "not found"}', "JSON text"),
        (b"PK\x03\x04" + bytes(30), "a zip archive"),
        (pickle.dumps(print), "never unpickles"),
    ],
)
def test_a_foreign_file(read_bytes, content, cause):
    with pytest.raises(ModelError, match=cause):
        read_bytes(content)


@pytest.mark.parametrize("form", SMALL_FILES)
def test_every_truncation_is_noticed(read_bytes, form):
    content = SMALL_FILES[form]
    read_bytes(content)
    for length in range(len(content.rstrip(b"\0"))):
        with pytest.raises(ModelError):
            read_bytes(content[:length])


@pytest.mark.parametrize("form", SMALL_FILES)
def test_a_damaged_byte_raises_only_our_errors(read_bytes, form):
    content = SMALL_FILES[form]
    for position, byte in enumerate(content):
        for flipped in (0x01, 0xFF):
            with contextlib.suppress(TwinferError):
                read_bytes(content[:position] + bytes([byte ^ flipped]) + content[position + 1 :])


def test_missing_external_data(tmp_path):
    model, _ = single_node("Add", data(3), floats(1, 2, 3))
    path = tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    with pytest.raises(ModelError, match="give the model's path"):
        read_model(onnx.load(path, load_external_data=False))
    (tmp_path / "weights").unlink()
    with pytest.raises(ModelError, match="external data"):
        read_model(path)


@pytest.mark.parametrize(
    ("kind", "operands", "attributes", "cause"),
    [
        ("Add", [data(2), data(3)], {}, "do not broadcast"),
        ("Add", [data(2)], {}, "input size 1"),
        ("Conv", [IMAGE, noise(1, 3, 1, 1)], {}, "do not fit 2 channels"),
        ("Conv", [IMAGE, noise(1, 2, 1, 1)], {"strides": [0, 1]}, "must be positive"),
        ("Conv", [IMAGE, noise(1, 2, 1, 1)], {"auto_pad": "FULL"}, "auto_pad is 'FULL'"),
        ("MaxPool", [IMAGE], {}, "kernel_shape"),
        ("Reshape", [IMAGE, [5, -1]], {}, "cannot reshape"),
        ("Softmax", [IMAGE], {"axis": 4}, "axis 4 is outside"),
        ("Gather", [IMAGE, [1]], {}, "an index leaves"),
        ("Resize", [IMAGE], {}, "either scales or sizes"),
        ("ReduceSum", [IMAGE], {"keepdims": 2}, "keepdims must be 0 or 1"),
        ("Clip", [IMAGE, np.float32("nan")], {}, "is NaN"),
        ("Concat", [IMAGE, None], {"axis": 0}, "left out"),
        ("Slice", [IMAGE, [0], [1], [0], [0]], {}, "a step is 0"),
        ("Slice", [IMAGE, [0, 1], [1, 2], [1, -3]], {}, "repeat"),
        ("Einsum", [data(2, 2)], {"equation": "ij->ik"}, "new or repeated label"),
        ("Range", [*floats(0, np.inf, 1)], {}, "no end"),
    ],
)
def test_an_invalid_node_is_named(kind, operands, attributes, cause):
    with pytest.raises(ModelError, match=f"{kind} node 'subject' is invalid: .*{cause}"):
        read_model(single_node(kind, *operands, **attributes)[0])


@pytest.mark.parametrize(
    ("wiring", "outputs", "cause"),
    [
        ([("z", "y")], ["y"], "no input, constant or earlier node gives 'z'"),
        ([("x", "y")], ["z"], "no input, constant or earlier node gives 'z'"),
        ([("x", "y"), ("x", "y")], ["y"], "already a tensor called 'y'"),
        ([("x", "y")], [], "no output"),
        ([("b", "a"), ("a", "b")], ["a"], "a cycle: '[ab]' -> '[ab]'"),
        ([("a", "a")], ["a"], "a cycle: 'a' -> 'a'"),
    ],
)
def test_a_miswired_graph(wiring, outputs, cause):
    nodes = [make_node("Relu", [source], [result]) for source, result in wiring]
    with pytest.raises(ModelError, match=cause):
        read_model(make_model(nodes, {"x": [2]}, outputs))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m, g: setattr(m, "version", 2), "schema version is 2"),
        (lambda m, g: setattr(g.tensors[1], "buffer", 9), "no buffer 9"),
        (
            lambda m, g: setattr(g.tensors[1], "shape", [1, 1, 1, 2]),
            "has 8 bytes, but its data has 16",
        ),
        (lambda m, g: setattr(g.tensors[1], "shape", [1, -1, 1, 2]), "an extent is negative"),
        (lambda m, g: setattr(g.tensors[1], "shape", [2, 1, 1, 2]), "first axis must be 1"),
        (lambda m, g: setattr(g.operators[0], "opcodeIndex", 1), "no operator code 1"),
        (lambda m, g: setattr(g.operators[0], "inputs", [0, -2]), "no tensor -2"),
        (lambda m, g: setattr(g.operators[0], "inputs", [0, -1]), "left out"),
        (lambda m, g: setattr(g.operators[0], "inputs", [0]), "cannot take 1 operands"),
        (lambda m, g: setattr(g.operators[0], "inputs", [2, 1]), "cycle"),
        (lambda m, g: setattr(g.operators[0].builtinOptions, "padding", 2), "no padding 2"),
    ],
)
def test_a_damaged_tflite_field_is_named(read_bytes, damage, cause):
    writer, table = TfliteWriter(), options("DepthwiseConv2D", strideH=1, strideW=1)
    operands = [writer.input("x", [1, 2, 4, 2]), writer.constant("w", noise(1, 2, 1, 2))]
    writer.operator("DEPTHWISE_CONV_2D", operands, [writer.tensor("y")], table)
    read_bytes(writer.finish(2))
    damage(writer.model, writer.graph)
    with pytest.raises(ModelError, match=cause):
        read_bytes(writer.finish(2))


@pytest.mark.parametrize("fields", [{"raw_data": b"\0\2"}, {"int32_data": [0, 2]}])
def test_any_byte_but_zero_is_one_truth(fields):
    model = make_model([], {}, ["c"])
    model.graph.initializer.add(name="c", dims=[2], data_type=TensorProto.BOOL, **fields)
    assert read_model(model).constants["c"].tobytes() == b"\0\1"


def test_nodes_out_of_order_are_sorted():
    wiring = [("b", "c"), ("x", "a"), ("x", "d"), ("a", "b")]
    nodes = [make_node("Neg", [source], [result]) for source, result in wiring]
    network = read_model(make_model(nodes, {"x": [2]}, ["c", "d"]))
    assert [node.output for node in network.nodes] == ["a", "d", "b", "c"]


def test_names_never_reach_a_kernel(device):
    name = '*/ "quoted" \n#error planted\n'
    nodes = [make_node("Conv", [f"{name}x", f"{name}w"], [f"{name}y"], name)]
    model = make_model(
        nodes, {f"{name}x": [1, 2, 3, 3]}, [f"{name}y"], {f"{name}w": noise(2, 2, 1, 1)}
    )
    backend = twinfer.backend("opencl", device=device)
    steps = make_plan(twinfer.optimize(read_model(model), [backend]), builds=False).steps
    source = "".join(backend.write_code(step.group) for step in steps if step.group)
    assert "Conv" in source
    assert "planted" not in source


def test_all_that_an_onnx_model_lacks_is_listed_at_once():
    nodes = [
        make_node("Reshape", ["x", "target"], ["a"], "dynamic"),
        *(make_node("Det", ["a"], [f"d{i}"]) for i in range(5)),
        make_node("Relu", ["d0"], ["b"]),
        make_node("Equal", ["b", "b"], ["c"], "compare"),
        make_node("SplitToSequence", ["c"], ["e"], "list"),
        make_node("Relu", ["e"], ["y"], "private", domain="com.example"),
        make_node("Cast", ["x"], ["text"], to=TensorProto.STRING),
    ]
    model = make_model(nodes, {"x": [4], "target": np.ones(65, int)}, ["y"])
    assert refusals(read_model, model) == [
        "Reshape with a shape computed at run time: 'dynamic'",
        "Det: 'd0', 'd1', 'd2', 'd3', 'd4'",
        "SplitToSequence: 'list'",
        "com.example.Relu: 'private'",
        "Cast of type string: 'text'",
    ]


@pytest.mark.parametrize(
    ("kind", "operands", "attributes", "refusal"),
    [
        ("Identity", [Input(np.array(["a"], object))], {}, "inputs of type string: 'x0'"),
        ("Identity", [np.array(["a"], object)], {}, "constants of type string: 'x0'"),
        ("Identity", [np.array(["a"], object)], {}, "Identity on constants .*: 'subject'"),
        ("Dropout", [IMAGE, None, np.True_], {}, "in training mode"),
        ("Softmax", [Input(np.eye(2, dtype=int))], {}, "Softmax on int64 tensors"),
        ("Cast", [IMAGE], {"to": TensorProto.COMPLEX64}, "Cast of type complex64: 'subject'"),
        (
            "AveragePool",
            [data(1, 1, 6)],
            {
                "kernel_shape": [2],
                "dilations": [2],
                "strides": [2],
                "ceil_mode": 1,
                "count_include_pad": 1,
            },
            "a dilated window overhangs",
        ),
        ("Add", [IMAGE, IMAGE], {"opset": 6}, "Add of opset 6"),
        ("Relu", [IMAGE], {"opset": 999}, "opset 999"),
    ],
)
def test_an_unsupported_variant_says_which(kind, operands, attributes, refusal):
    with pytest.raises(UnsupportedError, match=refusal):
        read_model(single_node(kind, *operands, **attributes)[0])


def test_all_that_a_tflite_model_lacks_is_listed_at_once(read_bytes):
    writer = TfliteWriter()
    scaled = {"dtype": "int8", "quantization": QuantizationParametersT(scale=[0.1], zeroPoint=[0])}
    x, a, b = writer.input("x", [2]), writer.tensor("a"), writer.tensor("b")
    c, d = writer.tensor("c", **scaled), writer.tensor("d", **scaled)
    writer.operator("RFFT2D", [x], [a])
    writer.operator("Detect", [a], [b])
    writer.operator("QUANTIZE", [b], [c])
    writer.operator("FLOOR", [c], [d])
    assert refusals(read_bytes, writer.finish(d)) == [
        "RFFT2D: 'a'",
        "custom operator Detect: 'b'",
        "FLOOR on quantised tensors: 'd'",
    ]
