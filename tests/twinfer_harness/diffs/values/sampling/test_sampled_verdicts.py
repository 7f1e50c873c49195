"""`compare` where bounds give out: on final outputs, and in reduced arithmetic."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from support.onnx_models import make_model, run_onnxruntime
from twinfer.errors import OperandError
from twinfer.graph import ops
from twinfer.importers import read_model
from twinfer_harness.compare import compare
from twinfer_harness.inputs.noise import noise
from twinfer_harness.inputs.sketch import Sketch
from twinfer_harness.results.arithmetic import ARITHMETICS
from twinfer_harness.search.fuzz.generator import fuzz_case
from twinfer_harness.selftest.dumps.imitation import imitate
from twinfer_harness.selftest.networks import DEEP_NETWORKS
from twinfer_harness.system.files import write_arrays
from twinfer_harness.verdict import Verdict

AGREE, DISAGREE = Verdict.AGREE, Verdict.DISAGREE


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def dense(depth=6, rows=16, width=48, dtype=np.float32):
    """A model of `depth` layers, whose nodes m0, r0, m1, ... are named as their results are."""
    nodes, weights, x = [], {}, "x"
    for i in range(depth):
        weights[f"w{i}"] = (normal(width, width, seed=i) * (2 / width) ** 0.5).astype(dtype)
        nodes.append(make_node("MatMul", [x, f"w{i}"], [f"m{i}"], f"m{i}"))
        nodes.append(make_node("Relu", [f"m{i}"], [x := f"r{i}"], f"r{i}"))
    inputs = {"x": normal(rows, width).astype(dtype)}
    return make_model(nodes, inputs, [x], weights), inputs


def dump_of(model, inputs, arithmetic, every_tensor=False, **faults):
    """`faults` has a function of the result for each node that is wrong."""
    network = read_model(model, every_tensor=every_tensor)

    def tamper(node, operands, y):
        return faults.get(node.origin[0], np.asarray)(y).astype(y.dtype)

    values = imitate(network, inputs, ARITHMETICS[arithmetic], tamper)
    computed = {x: values[t] for x, t in network.outputs.items() if t in network.producers}
    return inputs | computed


def without_last_channel(y):
    return y * (np.arange(y.shape[-1]) < y.shape[-1] - 1)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_an_honest_output_agrees_and_a_lost_channel_does_not(arithmetic):
    model, inputs = dense()
    honest = compare(model, dump_of(model, inputs, arithmetic), arithmetic=arithmetic)
    assert (honest.verdict, honest.arithmetic) == (AGREE, arithmetic)
    sizes = honest.judgements[0].sampled
    assert 0.5 < sizes.drift / sizes.expected < 1.5
    faulty = dump_of(model, inputs, arithmetic, r2=without_last_channel)
    result = compare(model, faulty, arithmetic=arithmetic)
    assert (result.verdict, result.fits) == (DISAGREE, None)
    assert f"times what {arithmetic} rounding gives" in result.findings[0].message


@pytest.mark.parametrize("arithmetic", ["tf32", "float16", "bfloat16"])
def test_an_undeclared_arithmetic_disagrees_and_is_named(arithmetic):
    model, inputs = dense()
    result = compare(model, dump_of(model, inputs, arithmetic))
    assert (result.verdict, result.arithmetic, result.fits) == (DISAGREE, "float32", arithmetic)


def test_half_precision_sums_are_named():
    model, inputs = dense(depth=1, width=512)
    dump = dump_of(model, inputs, "float16-sums")
    assert compare(model, dump, arithmetic="float16").fits == "float16-sums"


def test_a_fault_as_small_as_half_precision_is_not_taken_for_it():
    model, inputs = dense()
    dump = dump_of(model, inputs, "float32", r2=lambda y: y * (1 + normal(*y.shape) / 2000))
    result = compare(model, dump)
    assert (result.verdict, result.fits) == (DISAGREE, None)
    assert "left no mark" in result.findings[0].pattern


def test_more_accuracy_than_declared_is_no_fault_and_the_verdict_repeats():
    model, inputs = dense()
    dump = inputs | run_onnxruntime(model, inputs)
    first, second = (compare(model, dump, arithmetic="bfloat16") for _ in range(2))
    assert first.verdict is AGREE
    assert first == second


@pytest.mark.parametrize("blank", [0, np.nan, np.inf])
def test_a_blank_output_disagrees(blank):
    model, inputs = dense()
    dump = inputs | {"r5": np.full((16, 48), blank, np.float32)}
    assert compare(model, dump, arithmetic="bfloat16").verdict is DISAGREE


def test_one_channel_that_is_a_little_off_is_found():
    model, inputs = dense(rows=64)
    dump = dump_of(model, inputs, "float16")
    dump["r5"][:, 7] += 0.005
    (finding,) = compare(model, dump, arithmetic="float16").findings
    assert "column 7" in finding.message


def test_a_fault_comes_before_the_findings_that_an_arithmetic_explains():
    model, inputs = dense(depth=3)
    dump = dump_of(model, inputs, "bfloat16", every_tensor=True, m2=without_last_channel)
    result = compare(model, dump)
    found = [(finding.tensor, finding.fits) for finding in result.findings]
    assert found == [("m2", None), ("m0", "bfloat16"), ("m1", "bfloat16")]
    assert result.fits is None
    assert [each.tensor for each in compare(model, dump, arithmetic="bfloat16").findings] == ["m2"]


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_dump_may_hold_narrow_arrays(twinfer_command, tmp_path, name, dtype):
    model, inputs = dense(depth=2)
    onnx.save(model, tmp_path / "m.onnx")
    dump = {key: x.astype(dtype) for key, x in dump_of(model, inputs, name).items()}
    write_arrays(tmp_path / "d.npz", dump)
    words = "compare", tmp_path / "m.onnx", tmp_path / "d.npz"
    assert f"add --arithmetic {name}" in twinfer_command(*words).out
    status, out, _ = twinfer_command(*words, "--arithmetic", name)
    assert status == 0
    assert "would show" in out


def test_tensor_cores_may_truncate():
    model, inputs = dense(depth=8)
    y = inputs["x"]
    for weights in map(onnx.numpy_helper.to_array, model.graph.initializer):
        a, b = ((x.view("u4") & 0xFFFFE000).view("f4") for x in (y, weights))
        y = np.maximum(a @ b, 0)
    assert compare(model, inputs | {"r7": y}).fits == "tf32"
    assert compare(model, inputs | {"r7": y}, arithmetic="tf32").verdict is AGREE
    assert compare(model, inputs | {"r7": y * 0.99}, arithmetic="tf32").verdict is DISAGREE


@pytest.mark.parametrize("terms", [8192, 40_000])
def test_a_long_sum_cannot_hide_half_precision(terms):
    x, w = normal(2, terms), normal(terms, 8)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": w})
    term_by_term = np.cumsum(x[..., None] * w, axis=1)[:, -1]
    assert compare(model, {"x": x, "y": term_by_term}).verdict is AGREE
    halved = x.astype("f2").astype("f4") @ w
    assert compare(model, {"x": x, "y": halved}).verdict is DISAGREE


def test_equal_terms_round_alike():
    s = Sketch()
    x = s.x(64, 4096)
    network = s.done(total := s.add(ops.Reduce(ops.Reduction.SUM, (1,)), x))
    flat = np.repeat(normal(64, 1), 4096, axis=1)
    dump = {x: flat, total: np.cumsum(flat, axis=1)[:, -1:]}
    assert compare(network, dump).verdict is AGREE
    assert compare(network, dump | {total: dump[total] * np.float32(1.001)}).verdict is DISAGREE


def test_an_overflow_is_named_at_its_node():
    nodes = [make_node("Add", ["x", "mask"], ["z"], "masking"), make_node("Softmax", ["z"], ["y"])]
    inputs, mask = {"x": normal(4, 8) - 30}, np.float32([[-65504], [0], [0], [0]])
    model = make_model(nodes, inputs, ["y"], {"mask": mask})
    (finding,) = compare(model, dump_of(model, inputs, "float16"), arithmetic="float16").findings
    assert finding.verdict is DISAGREE
    assert "overflow" in finding.pattern
    assert "'masking'" in finding.pattern


def test_a_runtime_may_keep_a_tensor_wider_than_it_dumps_it():
    model, inputs = dense(dtype=np.float16)
    values, y = {}, inputs["x"].astype(np.float32)
    for i, weights in enumerate(model.graph.initializer):
        values[f"r{i}"] = y = np.maximum(y @ onnx.numpy_helper.to_array(weights), 0)
    dump = inputs | {name: x.astype(np.float16) for name, x in values.items()}
    result = compare(model, dump)
    assert (result.verdict, result.arithmetic) == (AGREE, "float16")
    assert "kept wider than dumped" in result.judgements[-1].arithmetic
    assert compare(model, dump | {"r5": dump["r5"] * np.float16(1.01)}).verdict is DISAGREE


def test_a_wider_tensor_may_settle_the_ties_of_its_dump():
    nodes = [make_node("Cos", ["x"], ["c"]), make_node("ArgMax", ["c"], ["y"])]
    x = np.float16(normal(40, 64) / 100)
    wide = np.cos(x.astype(float))
    dump = {"x": x, "c": np.float16(wide), "y": wide.argmax(0, keepdims=True)}
    assert compare(make_model(nodes, {"x": x}, ["y"]), dump).verdict is not DISAGREE


def test_a_runtime_may_fuse_through_tensors_that_it_dumps():
    nodes = [
        make_node("Add", ["x", "three"], ["a"]),
        make_node("Clip", ["a", "zero", "six"], ["c"]),
        make_node("Mul", ["x", "c"], ["p"]),
        make_node("Div", ["p", "six"], ["y"]),
    ]
    x, constants = normal(4096) * 3, dict(zip(("zero", "three", "six"), np.float32([0, 3, 6])))
    model = make_model(nodes, {"x": x}, ["a", "c", "p", "y"], constants)
    fused = (x * np.clip(x.astype(float) / 6 + 0.5, 0, 1)).astype(np.float32)
    dump = {"x": x} | run_onnxruntime(model, {"x": x}) | {"y": x * np.clip(x / 6 + 0.5, 0, 1)}
    assert "fused through dumped tensors" in compare(model, dump).judgements[-1].arithmetic
    assert compare(model, dump | {"y": fused * np.float32(1 + 4e-6)}).verdict is DISAGREE


@pytest.mark.full
def test_a_recurrent_layer_gets_a_verdict():
    weights = {"w": normal(1, 48, 8) / 3, "r": normal(1, 48, 16) / 2}
    inputs = {"x": normal(33, 1, 8)}
    node = make_node("GRU", ["x", "w", "r"], ["y"], hidden_size=16)
    model = make_model([node], inputs, ["y"], weights)
    dump = inputs | run_onnxruntime(model, inputs)
    assert compare(model, dump).verdict is AGREE
    dump["y"][20] += 1e-4
    assert compare(model, dump).verdict is DISAGREE


@pytest.mark.full
def test_a_fused_quantised_model_agrees_and_a_wrong_zero_point_does_not():
    def requantized(name, scale, result):
        yield make_node("QuantizeLinear", [name, scale, "z"], [f"{name}.q"])
        yield make_node("DequantizeLinear", [f"{name}.q", scale, "z"], [result])

    nodes = [
        *requantized("x", "fine", "xd"),
        make_node("DequantizeLinear", ["w", "ws"], ["wd"]),
        make_node("Conv", ["xd", "wd"], ["c"], pads=[1] * 4),
        *requantized("c", "fine", "cd"),
        make_node("Add", ["cd", "xd"], ["a"]),
        *requantized("a", "coarse", "ad"),
        make_node("AveragePool", ["ad"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        *requantized("p", "coarse", "y"),
    ]
    constants = dict(zip(("fine", "coarse", "ws"), np.float32([0.03, 0.06, 0.002])))
    constants |= {"z": np.uint8(128), "w": np.int8(normal(16, 16, 3, 3).clip(-2, 2) * 30)}
    inputs = {"x": normal(1, 16, 32, 32)}
    model = make_model(nodes, inputs, ["y"], constants)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert compare(model, inputs | {"y": y}, any_rounding=True).verdict is AGREE
    moved = y + constants["coarse"]
    assert compare(model, inputs | {"y": moved}, any_rounding=True).verdict is DISAGREE


def test_labels_may_differ_only_at_near_ties():
    model, inputs = dense(rows=200)
    model.graph.node.append(make_node("ArgMax", ["m5"], ["label"], axis=1))
    model.graph.output[0].name = "label"
    dump = dump_of(model, inputs, "float16")
    assert compare(model, dump, arithmetic="float16").verdict is AGREE
    dump["label"][:20] += 1
    assert compare(model, dump, arithmetic="float16").verdict is DISAGREE


def test_an_index_out_of_range_is_an_error_unless_the_runtime_made_it():
    nodes = [make_node("Abs", ["ids"], ["at"]), make_node("Gather", ["table", "at"], ["y"])]
    ids, table = np.int64([1, 2]), normal(3, 4)
    model = make_model(nodes, {"ids": ids}, ["y"], {"table": table})
    with pytest.raises(OperandError, match="outside an axis"):
        compare(model, {"ids": ids + 5, "y": table[ids]}, arithmetic="float16")
    result = compare(model, {"ids": ids, "at": ids + 5, "y": table[ids]}, arithmetic="float16")
    assert (result.verdict, result.findings[0].tensor) == (DISAGREE, "at")


@pytest.mark.full
def test_a_softmax_on_the_wrong_axis_is_found_in_half_precision():
    network = DEEP_NETWORKS["transformer"](0)
    inputs = noise(network, 0)

    def tamper(node, operands, y):
        powers = np.exp(operands[0])
        return powers / powers.sum(0) if node.origin == ("attend1",) else y

    values = imitate(network, inputs, ARITHMETICS["float16"], tamper)
    outputs = {name: values[name] for name in network.outputs}
    assert compare(network, inputs | outputs, arithmetic="float16").verdict is DISAGREE
    everything = {name: values[name] for name in network.producers}
    (finding,) = compare(network, inputs | everything, arithmetic="float16").findings
    assert finding.nodes == ("attend1",)


@pytest.mark.full
@pytest.mark.parametrize("arithmetic", ["tf32", "bfloat16"])
def test_no_false_alarm_on_random_networks_and_hostile_inputs(arithmetic):
    for seed in range(100):
        network, inputs = fuzz_case(seed)
        values = imitate(network, inputs, ARITHMETICS[arithmetic])
        dump = inputs | {name: values[tensor] for name, tensor in network.outputs.items()}
        assert compare(network, dump, arithmetic=arithmetic).verdict is not DISAGREE, seed


def ranked_scores(ending):
    """The indices `y` of the best of 300 scores, some of which nearly tie."""
    model, inputs = dense(rows=300, width=32)
    constants = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    constants |= {"ws": normal(1, 1, 32), "wb": normal(1, 32, 4), "k": np.int64([40])}
    nodes = [
        *model.graph.node,
        make_node("Transpose", ["r5"], ["columns"]),
        make_node("MatMul", ["ws", "columns"], ["scores"]),
        make_node("MatMul", ["r5", "wb"], ["boxes"]),
        *ending,
    ]
    return make_model(nodes, inputs, ["y"], constants), inputs


@pytest.mark.parametrize("arithmetic", ["float32", "float16"])
@pytest.mark.parametrize(
    "ending",
    [
        [make_node("NonMaxSuppression", ["boxes", "scores", "k"], ["y"])],
        [make_node("TopK", ["scores", "k"], ["best", "at"]), make_node("Add", ["at", "k"], ["y"])],
    ],
    ids=["boxes", "shifted"],
)
def test_an_index_that_is_off_by_one_is_not_a_small_error(ending, arithmetic):
    model, inputs = ranked_scores(ending)
    network = read_model(model, inputs=inputs)
    y = imitate(network, inputs, ARITHMETICS[arithmetic])[network.outputs["y"]]
    assert compare(model, inputs | {"y": y}, arithmetic=arithmetic).verdict is not DISAGREE
    assert compare(model, inputs | {"y": y + 1}, arithmetic=arithmetic).verdict is not AGREE


@pytest.mark.parametrize("depth", [2, 6])
def test_a_bfloat16_model_is_judged_as_such(depth):
    model, inputs = dense(depth, dtype=ml_dtypes.bfloat16)

    def judged(gain):
        x = inputs["x"].astype(np.float32)
        for weights in map(onnx.numpy_helper.to_array, model.graph.initializer):
            x = np.maximum(gain * x @ weights.astype(np.float32), 0)
        result = compare(model, inputs | {f"r{depth - 1}": x.astype(ml_dtypes.bfloat16)})
        return result.arithmetic, result.verdict

    assert judged(1) == ("bfloat16", AGREE)
    assert judged(1.02) == ("bfloat16", DISAGREE)


def halved(x):
    return x.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("arithmetic", ["tf32", "bfloat16"])
def test_a_lost_term_shows_in_a_declared_product(arithmetic):
    model, inputs = dense(depth=1, width=256)
    last = np.outer(inputs["x"][:, -1], onnx.numpy_helper.to_array(model.graph.initializer[0])[-1])
    honest = dump_of(model, inputs, arithmetic)
    assert compare(model, honest).fits == arithmetic
    assert compare(model, honest, arithmetic=arithmetic).verdict is AGREE
    faulty = dump_of(model, inputs, arithmetic, m0=lambda y: y - last)
    result = compare(model, faulty, arithmetic=arithmetic)
    assert (result.verdict, result.fits) == (DISAGREE, None)


def test_a_bias_may_be_added_after_the_sums_are_stored():
    """Each channel then leans one way, which the mean over its pixels lays bare."""
    nodes = [
        make_node("Conv", ["x", "w", "b"], ["c"]),
        make_node("Sub", ["c", "x"], ["d"]),
        make_node("GlobalAveragePool", ["d"], ["y"]),
    ]
    x, bias = halved(6 + normal(1, 16, 64, 64) / 3), halved(normal(16) / 50)
    weights = np.eye(16, dtype=np.float32)[..., None, None] * np.float32(1.0009765625)
    model = make_model(nodes, {"x": x}, ["y"], {"w": weights, "b": bias})
    stored = halved(halved(x * weights.max()) + bias[:, None, None])
    y = halved(halved(stored - x).mean((2, 3), keepdims=True))
    assert compare(model, {"x": x, "y": y}, arithmetic="float16").verdict is AGREE
    assert (
        compare(model, {"x": x, "y": y + np.float32(0.004)}, arithmetic="float16").verdict
        is DISAGREE
    )


def test_half_precision_with_float32_outputs_is_told_from_tf32():
    nodes, weights, x = [], {}, "x"
    for i in range(4):
        weights[f"w{i}"] = normal(48, 48, seed=i) / 20
        nodes.append(make_node("MatMul", [x, f"w{i}"], [f"m{i}"]))
        nodes.append(make_node("Add", [x, f"m{i}"], [x := f"r{i}"]))
    inputs = {"x": halved(normal(64, 48))}
    model = make_model(nodes, inputs, [x], weights)
    for name, store in ("float16", halved), ("tf32", np.asarray):
        y = inputs["x"]
        for w in weights.values():
            y = store(y) + halved(y) @ halved(w)
        assert compare(model, inputs | {x: y}).fits == name


@pytest.mark.full
def test_a_fault_in_a_few_probabilities_never_fits():
    model, inputs = dense(rows=1, width=4)
    model.graph.node.append(make_node("Softmax", ["m5"], ["p"]))
    model.graph.output[0].name = "p"
    for size in np.geomspace(1e-4, 1e-2, 12):
        for sign in -1, 1:
            dump = dump_of(model, inputs, "float32", r2=lambda y, by=sign * size: y * (1 + by))
            result = compare(model, dump)
            assert (result.verdict, result.fits) == (DISAGREE, None)


def test_a_saturated_result_agrees_only_if_it_needs_no_absolute_error():
    model, inputs = dense()
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(30), "low"))
    model.graph.node.extend(
        [make_node("Sub", ["r5", "low"], ["z"]), make_node("Sigmoid", ["z"], ["p"])]
    )
    model.graph.output[0].name = "p"
    dump = dump_of(model, inputs, "float32")
    assert compare(model, dump).verdict is AGREE
    (finding,) = compare(model, dump_of(model, inputs, "tf32")).findings
    assert finding.verdict is Verdict.INCONCLUSIVE
    assert "saturate" in finding.message
    assert compare(model, dump | {"p": dump["p"] + np.float32(1e-5)}).verdict is DISAGREE


def test_an_overflow_that_leaves_finite_results_is_named_too():
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    constants = {"gain": ones, "shift": normal(4), "mean": zeros, "variance": ones * 1e6}
    node = make_node("BatchNormalization", ["x", *constants], ["y"])
    inputs = {"x": 1000 * normal(8, 4, 8)}
    model = make_model([node], inputs, ["y"], constants)
    (finding,) = compare(model, dump_of(model, inputs, "float16"), arithmetic="float16").findings
    assert "'variance' reaches 1e+06" in finding.pattern
    doubled = inputs | {"y": halved(2 * dump_of(model, inputs, "float32")["y"])}
    assert "overflow" not in compare(model, doubled, arithmetic="float16").findings[0].pattern


def test_a_norm_may_keep_its_mean_wider_than_half_precision_is_declared():
    """Flat rows cancel but for the error of their float32 mean, which the norm magnifies."""
    x = np.repeat(normal(1, 16, 1), 1500, -1)
    constants = {"gain": np.ones(16, np.float32), "bias": np.full(16, 0.25, np.float32)}
    node = make_node("InstanceNormalization", ["x", "gain", "bias"], ["y"])
    mean = np.cumsum(x, -1)[..., -1:] / np.float32(1500)
    dump = {"x": x, "y": (x - mean) / np.float32(1e-5**0.5) + np.float32(0.25)}
    model = make_model([node], {"x": x}, ["y"], constants)
    assert compare(model, dump, arithmetic="float16").verdict is not DISAGREE


@pytest.mark.parametrize("depth", [1, 6])
def test_a_fast_tanh_must_be_declared_and_a_coarser_one_still_disagrees(depth):
    model, inputs = dense(depth)
    for node in model.graph.node[1::2]:
        node.op_type = "Tanh"

    def dump(bits):
        def coarse(y):
            return y * (1 + 2.0**-bits * normal(*y.shape))

        return dump_of(model, inputs, "float32", **{f"r{i}": coarse for i in range(depth)})

    undeclared = compare(model, dump(18))
    assert (undeclared.verdict, undeclared.fits) == (DISAGREE, None)
    assert "float32+fast-tanh or coarser" in undeclared.findings[0].pattern
    assert compare(model, dump(18), arithmetic="float32+fast-tanh").verdict is AGREE
    assert compare(model, dump(15), arithmetic="float32+fast-tanh").verdict is DISAGREE
