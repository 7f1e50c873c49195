"""Small files that ask for a great deal are refused before it is taken."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from support.onnx_models import make_model, single_node
from support.operands import data, floats, noise
from support.sparse_cases import FORMS, sparse_model
from support.tflite_models import SAME, Scaled, TfliteWriter, options, single_operator
from twinfer import ArgumentError, ModelError, read_model
from twinfer.importers import Limits

X = data(1, 2, 4, 4)
HUGE = 2**20


def relus(count, shape=(256,)):
    nodes = [make_node("Relu", [f"t{i}"], [f"t{i + 1}"]) for i in range(count)]
    return make_model(nodes, {"t0": shape}, [f"t{count}"])


def node(kind, *operands, **attributes):
    return single_node(kind, *operands, **attributes)[0]


def sparse_constant(dims):
    parts = numpy_helper.from_array(floats(1), "s"), numpy_helper.from_array(np.int64([0]))
    return node("Constant", sparse_value=helper.make_sparse_tensor(*parts, dims))


def calling(callees):
    """Function i calls each function of `callees[i]` in turn. The graph calls the first."""
    model = make_model([make_node("f0", ["x"], ["y"], domain="own")], {"x": [2]}, ["y"])
    model.opset_import.append(helper.make_opsetid("own", 1))
    for number, called in enumerate(callees):
        body = [make_node("Neg", ["a"], ["t0"])]
        body += [
            make_node(f"f{callee}", [f"t{i}"], [f"t{i + 1}"], domain="own")
            for i, callee in enumerate(called)
        ]
        ends = ["a"], body[-1].output
        model.functions.append(
            helper.make_function("own", f"f{number}", *ends, body, model.opset_import)
        )
    return model


def tflite_input(shape):
    writer = TfliteWriter()
    return writer.finish(writer.input("x", shape))


def tflite_pool(height, x=X, dtype="float32"):
    window = {"filterHeight": height, "filterWidth": 1, "strideH": 1, "strideW": 1, "padding": SAME}
    return single_operator("AVERAGE_POOL_2D", x, table=options("Pool2D", **window), dtype=dtype)[0]


BYTES = Scaled(type(X)(np.int8(X.array)), 0.1)
GREEDY = {
    "input": (lambda: relus(1, [HUGE, HUGE]), "max_tensor_bytes"),
    "empty input": (lambda: relus(1, [0, 2**62]), "max_tensor_bytes"),
    "rank": (lambda: relus(1, [1] * 100), "max_rank"),
    "reshape": (lambda: node("Reshape", data(1), [1] * 17), "max_rank"),
    "fill": (lambda: node("ConstantOfShape", [HUGE, HUGE]), "max_tensor_bytes"),
    "range": (lambda: node("Range", *np.int64([0, 2**40, 1])), "max_tensor_bytes"),
    "tile": (lambda: node("Tile", noise(2, 2), [HUGE, HUGE]), "max_tensor_bytes"),
    "pad": (lambda: node("Pad", noise(2), [0, 2**40]), "max_tensor_bytes"),
    "sparse": (lambda: sparse_constant([HUGE, HUGE]), "max_tensor_bytes"),
    "padding that strides skip": (
        lambda: node("Conv", X, noise(1, 2, 1, 1), pads=[HUGE] * 4, strides=[HUGE] * 2),
        "padded operand .* max_tensor_bytes",
    ),
    "window": (lambda: node("LRN", X, size=2**24), "window .* max_span"),
    "resize": (lambda: node("Resize", X, None, None, [1, 2, 4, 2**40]), "max_span"),
    "filter": (
        lambda: node("Resize", X, None, floats(1, 1, 1, 1e-12), mode="linear", antialias=1),
        "max_span",
    ),
    "functions": (lambda: calling([[i + 1] * 2 for i in range(40)] + [[]]), "max_nodes"),
    "recursion": (lambda: calling([[1], [0]]), "in a cycle: 'f[01]' -> 'f[01]'"),
    "tflite input": (lambda: tflite_input([HUGE, HUGE]), "max_tensor_bytes"),
    "tflite rank": (lambda: tflite_input([1] * 100), "max_rank"),
    "tflite window": (lambda: tflite_pool(2**30), "max_span"),
    "quantised window": (lambda: tflite_pool(2**28, BYTES, Scaled("int8", 0.1)), "max_span"),
    "tflite resize": (
        lambda: single_operator("RESIZE_NEAREST_NEIGHBOR", X, [2**30, 1])[0],
        "max_span",
    ),
}


@pytest.fixture
def saved(tmp_path):
    def save(model):
        content = model if isinstance(model, bytes) else model.SerializeToString()
        (tmp_path / "model").write_bytes(content)
        return tmp_path / "model"

    return save


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_model_is_refused_before_memory_is_taken(name, saved):
    make, cause = GREEDY[name]
    read_model(relus(1))
    read_model(saved(tflite_input([1])))
    path = saved(make())
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match=cause):
            read_model(path)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("model", "name", "needed"),
    [
        (relus(5), "max_nodes", 5),
        (node("Sum", *[X] * 7), "max_nodes", 6),
        (relus(1, [1] * 20), "max_rank", 20),
        (relus(1), "max_tensor_bytes", 1024),
        (relus(9), "max_total_bytes", 2048),
        (node("MaxPool", X, kernel_shape=[2, 3]), "max_span", 6),
    ],
)
def test_each_limit_is_exact_and_adjustable(model, name, needed, monkeypatch):
    network = read_model(model, limits=Limits(**{name: needed}))
    complaint = f"needs {name}={needed}, but the limit is {needed - 1}"
    for source in model, network:
        with pytest.raises(ModelError, match=complaint):
            read_model(source, limits=Limits(**{name: needed - 1}))
    monkeypatch.setenv("TWINFER_LIMITS", f"max_span=1e3, {name}={needed - 1}")
    with pytest.raises(ModelError, match=complaint):
        read_model(model)


def test_functions_may_nest_deeper_than_python_does():
    assert len(read_model(calling([[i + 1] for i in range(1100)] + [[]])).nodes) == 1101


def test_folded_constants_count_towards_the_total():
    nodes = [make_node("ConstantOfShape", ["shape"], [f"c{i}"]) for i in range(9)]
    model = make_model(nodes, {}, ["c0"], {"shape": [256]})
    with pytest.raises(ModelError, match="max_total_bytes"):
        read_model(model, limits=Limits(max_total_bytes=8192))


def test_sparse_tflite_weights_count_as_dense(saved):
    with pytest.raises(ModelError, match=r"'stored', float32\[4, 4\], needs max_tensor_bytes=64"):
        read_model(saved(sparse_model(*FORMS["rows"])), limits=Limits(max_tensor_bytes=63))


def test_a_long_sum_of_constants_is_left_for_run_time():
    fill = helper.make_tensor("one", TensorProto.FLOAT, [1], [1])
    nodes = [
        make_node("ConstantOfShape", ["shape"], ["a"], value=fill),
        make_node("MatMul", ["a", "a"], ["y"]),
    ]
    network = read_model(make_model(nodes, {}, ["y"], {"shape": [1100, 1100]}))
    assert [each.op.label for each in network.nodes] == ["MatMul"]


@pytest.mark.parametrize("text", ["nodes=5", "max_nodes", "max_nodes=inf", "max_rank=0"])
def test_a_malformed_variable_is_named(text, monkeypatch):
    monkeypatch.setenv("TWINFER_LIMITS", text)
    with pytest.raises(ArgumentError, match=r"TWINFER_LIMITS has|max_rank must be"):
        read_model(relus(1))


def test_limits_that_make_no_sense():
    with pytest.raises(ArgumentError, match="at most 32"):
        Limits(max_rank=33)
    with pytest.raises(ArgumentError, match="not dict"):
        read_model(relus(1), limits={"max_rank": 3})
