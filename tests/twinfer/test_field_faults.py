"""Kinds of fault that users of other runtimes have reported: each case's right result."""

import gc
import threading
from collections import Counter

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy.signal import correlate

import twinfer
from support.checking import Sketch
from twinfer import MemorySource, Options, ops

RANDOM = np.random.default_rng(0)


def whole(*shape):
    """Small whole numbers, whose sums are exact in float32."""
    return RANDOM.integers(-4, 5, shape).astype("float32")


def run(s, output, backend, **inputs):
    s.output(output, "y")
    return twinfer.load(s.build(), backend).run(inputs)["y"]


def convolved(x, weights, pad):
    padded = np.pad(x[0], ((0, 0), (pad, pad), (pad, pad))).astype(int)
    return np.stack([correlate(padded, w.astype(int), "valid", "direct")[0] for w in weights])[None]


def conv(s, x, weights, pad):
    window = ops.Window(weights.shape[2:], pads=((pad, pad),) * 2)
    return s.add(ops.Conv(window), s.input("x", x.shape), s.constant(weights))


def test_a_vector_store_stays_inside_its_sub_tensor(backend):
    s, x = Sketch(), whole(1, 1, 1, 20)
    a, b, c, d = s.add_many(ops.Split(3, (5,) * 4), s.input("x", x.shape))
    y = run(s, s.add(ops.Concat(3), s.f("add", a, b), s.f("add", c, d)), backend, x=x)
    np.testing.assert_array_equal(y.ravel(), x.reshape(2, 2, 5).sum(1).ravel())


def test_a_view_is_not_lost_behind_a_concat(backend):
    s, a, b = Sketch(), whole(1, 240, 416, 3), whole(1, 240, 416, 3)
    halves = (s.f("abs", s.input(name, a.shape)) for name in "ab")
    y = run(
        s, s.f("mul", s.add(ops.Concat(3), *halves), s.constant(np.float32(-1))), backend, a=a, b=b
    )
    np.testing.assert_array_equal(y, -np.abs(np.concatenate([a, b], 3)))


@pytest.mark.parametrize(
    ("side", "channels", "pad"), [(40, 24, 1), (231, 45, 0)], ids=["border", "tail"]
)
def test_borders_read_zeros_and_no_channel_is_dropped(side, channels, pad, backend):
    s, x, weights = Sketch(), whole(1, 3, side, side), whole(channels, 3, 3, 3)
    y = run(s, conv(s, x, weights, pad), backend, x=x)
    np.testing.assert_array_equal(y, convolved(x, weights, pad))


def test_imported_memory_needs_no_padding(backend):
    s, x, weights = Sketch(), whole(1, 3, 5, 7), whole(3, 3, 3, 3)
    runtime = backend.create_runtime()
    network = runtime.load_network(s.done(conv(s, x, weights, 1)), *[MemorySource.MALLOC] * 2)
    memory = np.full((5, *x.shape), np.nan, "float32")
    memory[1] = x
    runtime.enqueue_workload(network, {0: memory[1]}, {0: memory[3]})
    np.testing.assert_array_equal(memory[3], convolved(x, weights, 1))
    assert np.isnan(memory[::2]).all()


def test_host_access_needs_a_map(backend):
    handle = backend.tensor_handle_factory.create_tensor_handle(twinfer.TensorInfo([2]), False)
    handle.allocate()
    for _ in "never mapped", "no longer mapped":
        with pytest.raises(twinfer.StateError):
            handle.get_tensor().ptr_to_element([0])
        handle.map()
        handle.unmap()


def test_transposed_padding_is_as_in_onnx_runtime(backend):
    x, weights = whole(1, 4, 5, 6), numpy_helper.from_array(whole(4, 1, 4, 4), "w")
    node = helper.make_node(
        "ConvTranspose", ["x", "w"], ["y"], group=4, pads=[1] * 4, strides=[2, 2]
    )
    ends = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)]
        for n, s in (("x", x.shape), ("y", None))
    )
    graph = helper.make_graph([node], "g", *ends, [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(twinfer.load(model, backend).run({"x": x})["y"], expected)


def test_a_fused_operator_is_never_taken_for_add(backend):
    s, x, weights, other = Sketch(), whole(1, 3, 4, 4), whole(5, 3, 1, 1), whole(1, 5, 4, 4)
    operands, values = (
        (conv(s, x, weights, 0), s.input("z", other.shape)),
        (convolved(x, weights, 0), other),
    )
    expected = {}
    for name, function in ("mul", np.multiply), ("max", np.maximum), ("sub", np.subtract):
        for side in 1, -1:
            expected[s.f(name, *operands[::side])] = function(*values[::side])
    for name, y in twinfer.load(s.done(*expected), backend).run({"x": x, "z": other}).items():
        np.testing.assert_array_equal(y, expected[name])


def test_a_reduction_over_a_work_group_is_exact_every_run(backend):
    s = Sketch()
    model = twinfer.load(
        s.done(s.add(ops.Reduce(ops.Reduction.SUM, (1,)), s.input("x", (7, 256)))), backend
    )
    for _ in range(50):
        (y,) = model.run({"x": (x := whole(7, 256))}).values()
        np.testing.assert_array_equal(y[:, 0], x.sum(1))


@pytest.mark.parametrize(("rounding", "result"), [("DOUBLE", 12), ("SINGLE", 11)])
def test_rounding_rules(rounding, result, backend):
    s = Sketch()
    scale = s.constant(np.int32(1583594044)), s.constant(np.int32(-9))
    y = s.add(ops.Rescale(ops.Rounding[rounding]), s.input("x", [1], "int32"), *scale)
    assert run(s, y, backend, x=np.int32([7984])) == result


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_half_precision_accumulates_in_float32(dtype, backend):
    s, x = Sketch(), np.full((2, 4096), 1000, dtype)
    mean = s.add(
        ops.Reduce(ops.Reduction.MEAN, (1,)), s.add(ops.Softmax(0), s.input("x", x.shape, dtype))
    )
    large = s.add(ops.Reduce(ops.Reduction.MEAN, (1,)), "x")
    model = twinfer.CompiledModel(s.done(mean, large), [backend], Options(precision="float16"))
    assert [y.ravel().tolist() for y in model.run({"x": x}).values()] == [[0.5, 0.5], [1000, 1000]]


def test_threads_get_their_own_results(backend):
    s = Sketch()
    model = twinfer.load(s.done(s.f("neg", s.input("x", [64]), name="y")), backend)
    seen = {}

    def work(value):
        seen[value] = {y for _ in range(50) for y in model.run({"x": np.full(64, value, "f")})["y"]}

    threads = [threading.Thread(target=work, args=(value,)) for value in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {value: {-value} for value in range(6)}


@pytest.mark.full
def test_loading_and_dropping_leaves_nothing_behind(backend):
    s, x = Sketch(), whole(1, 3, 5, 7)
    network = s.done(conv(s, x, whole(3, 3, 3, 3), 1))

    def census(cycles):
        for _ in range(cycles):
            twinfer.load(network, backend).run({"x": x})
        gc.collect()
        kinds = map(type, gc.get_objects())
        return Counter(k for k in kinds if str(k.__module__).startswith(("twinfer", "pyopencl")))

    before = census(5)
    assert not census(500) - before
