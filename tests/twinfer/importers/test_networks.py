"""What an imported network looks like: its names, its folded constants and its shapes."""

import itertools
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper
from onnx.helper import make_node

from support.onnx_models import make_model, run_onnxruntime, single_node
from support.operands import assert_same_outputs, data, floats, noise, outputs_of
from support.tflite_models import TfliteWriter
from twinfer.errors import ArgumentError, ModelError
from twinfer.importers import read_model


def labels(network):
    return [node.op.label for node in network.nodes]


def relu(dimensions):
    return make_model([make_node("Relu", ["x"], ["y"])], {"x": dimensions}, ["y"])


def saved(folder, content):
    path = folder / "model"
    path.write_bytes(content)
    return path


def test_shape_arithmetic_folds_away():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "first"], ["batch"]),
        make_node("Equal", ["batch", "first"], ["empty"]),
        make_node("Where", ["empty", "rest", "batch"], ["rows"]),
        make_node("Concat", ["rows", "rest"], ["target"], axis=0),
        make_node("Reshape", ["x", "target"], ["y"]),
    ]
    model = make_model(nodes, {"x": ["n", 3, 4]}, ["y"], {"first": [0], "rest": [-1]})
    network = read_model(model, {"x": (2, 3, 4)})
    assert labels(network) == ["Reshape"]
    assert network.types["y"].shape == (2, 12)
    assert not network.constants


def test_an_initializer_listed_as_an_input_is_a_constant():
    node = make_node("Add", ["x", "w"], ["y"])
    network = read_model(make_model([node], {"w": ["n"], "x": [2]}, ["y"], {"w": floats(1, 2)}))
    assert network.inputs == ("x",)
    assert list(network.constants) == ["w"]


def test_gemm_is_a_product_with_a_constant_matrix_and_a_sum():
    network = read_model(single_node("Gemm", data(2, 3), noise(5, 3), noise(5), transB=1)[0])
    assert labels(network) == ["MatMul", "Add"]
    assert [node.origin for node in network.nodes] == [("subject",)] * 2
    weights = network.constants[network.nodes[0].inputs[1]]
    assert weights.shape == (3, 5)
    assert weights.flags.c_contiguous
    assert not weights.flags.writeable


def test_identities_cost_no_node_and_outputs_keep_their_order():
    nodes = [
        make_node("Identity", ["x"], ["same"]),
        make_node("Relu", ["same"], ["y"]),
        make_node("Dropout", ["y"], ["kept", "mask"]),
    ]
    network = read_model(make_model(nodes, {"x": [2]}, ["kept", "same", "y"]))
    assert list(network.outputs.items()) == [("kept", "y"), ("same", "x"), ("y", "y")]
    assert [node.origin for node in network.nodes] == [("y",)]


def test_generated_names_avoid_the_models_later_ones():
    nodes = [
        make_node("HardSigmoid", ["x"], ["y"], "gate"),
        make_node("Neg", ["y"], ["gate#1"]),
        make_node("Neg", ["gate#1"], ["constant#1"]),
    ]
    network = read_model(make_model(nodes, {"x": [2]}, ["constant#1"]))
    assert [node.output for node in network.nodes][-3:] == ["y", "gate#1", "constant#1"]


def test_local_functions_are_inlined():
    model = make_model([make_node("Twice", ["x"], ["y"], domain="local")], {"x": [2]}, ["y"])
    body = [make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Twice", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert outputs_of(read_model(model), {"x": floats(1, 2)})["y"].tolist() == [2, 4]


@pytest.mark.parametrize("opset", [17, 21])
@pytest.mark.parametrize(
    ("call", "outer", "inner"),
    [
        ("", "s: float = 0.5", "s"),
        ("<s = 0.25>", "s: float = 0.5", "s"),
        ("", "s", "s: float = 0.3"),
    ],
)
def test_a_function_keeps_its_defaults_and_its_opset(call, outer, inner, opset):
    head = f'<domain: "own", opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        graph (float[2] x) => (float[2] y) {{ c__1 = Neg(x)  y = own.Outer{call}(c__1) }}
        {head} Outer<{outer}>(a) => (b) {{ c = own.Inner<s: float = @s>(a)  b = own.Inner(c) }}
        {head} Inner<{inner}>(a) => (b) {{ c = LeakyRelu<alpha: float = @s>(a)  b = Add(a, c) }}
    """)
    inputs = {"x": floats(1, -2)}
    assert_same_outputs(outputs_of(read_model(model), inputs), run_onnxruntime(model, inputs))


def test_external_data_is_read_from_beside_the_model(tmp_path):
    model, _ = single_node("Add", data(3), floats(1, 2, 3))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert read_model(tmp_path / "m.onnx").constants["x1"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_a_sparse_initializer_becomes_dense(indices):
    model = make_model([make_node("Add", ["x", "w"], ["y"])], {"x": [2]}, ["y"])
    parts = (
        onnx.numpy_helper.from_array(floats(5, 7), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert read_model(model).constants["w"].tolist() == [[0, 5], [7, 0]]


def test_the_format_is_told_by_content(tmp_path):
    path = tmp_path / "misnamed.tflite"
    path.write_bytes(relu([2]).SerializeToString())
    assert labels(read_model(str(path))) == ["Clamp"]


def test_tflite_names_are_made_unique_and_outputs_keep_theirs(tmp_path):
    writer = TfliteWriter()
    chain = [writer.input("x", [2]), *map(writer.tensor, ["", "y", "y@2", "y"])]
    for source, result in itertools.pairwise(chain):
        writer.operator("NEG", [source], [result])
    network = read_model(saved(tmp_path, writer.finish(chain[-1])))
    names = ["tensor@1", "y@2@2", "y@2", "y"]
    assert [(node.output, *node.origin) for node in network.nodes] == list(zip(names, names))


def test_tflite_half_weights_fold_and_the_signature_opens_the_batch(tmp_path):
    writer = TfliteWriter()
    x = writer.input("x", [1, 2], shapeSignature=[-1, 2])
    weights, y = writer.tensor("weights"), writer.tensor("y")
    writer.operator("DEQUANTIZE", [writer.constant("half", np.float16([1, 2]))], [weights])
    writer.operator("MUL", [x, weights], [y])
    path = saved(tmp_path, writer.finish(y))
    assert labels(read_model(path)) == ["Mul"]
    assert read_model(path).constants["weights"].dtype == np.float32
    assert read_model(path).types["y"].shape == (1, 2)
    assert read_model(path, {"x": (5, 2)}).types["y"].shape == (5, 2)
    with pytest.raises(ArgumentError, match="axis 1 is fixed at 2"):
        read_model(path, {"x": (1, 3)})


@pytest.mark.parametrize("spelling", ["batch", "?", -1, None])
def test_an_open_dimension_needs_a_value(spelling):
    model = relu([spelling, 3])
    assert read_model(model, {"x": np.array([4, 3])}).types["y"].shape == (4, 3)
    with pytest.raises(ArgumentError, match=r"input 'x' is \[.*, 3\].*--shape x=N,3"):
        read_model(model)


def test_an_input_of_open_rank_takes_any_shape():
    assert read_model(relu(None), {"x": (4, 3, 2)}).types["y"].shape == (4, 3, 2)
    with pytest.raises(ArgumentError, match="input 'x'"):
        read_model(relu(None))


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        ({"z": (1, 3)}, "'z', which is not an input; the inputs are 'x'"),
        ({"x": (1, 3, 1)}, "input 'x'.*its rank is 2; give x=N,3"),
        ({"x": (1, 4)}, "input 'x'.*axis 1 is fixed at 3"),
        ({"x": (-1, 3)}, "input 'x'.*negative"),
        ({"x": (1.5, 3)}, "input 'x' must be a sequence of whole numbers"),
        ({"x": 3}, "input 'x' must be a sequence of whole numbers"),
        ((1, 3), "must map input names to shapes"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        read_model(relu(["n", 3]), shapes)


def test_a_node_that_fails_on_the_given_shapes_points_to_them(tmp_path):
    model = make_model([make_node("Add", ["x", "w"], ["y"])], {"x": ["n"]}, ["y"], {"w": noise(2)})
    with pytest.raises(ModelError, match=r"'y' is invalid: shapes \[3\].*takes the shapes given"):
        read_model(saved(tmp_path, model.SerializeToString()), {"x": [3]})


def test_a_network_passes_through_if_the_shapes_fit():
    network = read_model(relu([2]))
    assert read_model(network, {"x": [2]}) is network
    with pytest.raises(ArgumentError, match="fixed at 2"):
        read_model(network, {"x": [3]})


def test_the_parsers_load_on_demand():
    script = "import sys, twinfer.importers.zoo; assert not {'onnx', 'tflite'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
