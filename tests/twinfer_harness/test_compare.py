"""`twinfer compare`, on dumps of ONNX Runtime and LiteRT."""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from support.command_line import save_model
from support.dumps import dump_of
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import minilm, minilm_inputs
from support.onnx_models import make_model
from support.operands import Input
from support.tflite_models import run_litert, single_operator
from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.types import Quantization
from twinfer.importers import read_model
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.compare import compare
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.system.files import write_arrays
from twinfer_harness.verdict import Verdict

REAL_MODELS = {name: shapes for name, shapes in FLOAT_MODELS.items() if "zoo:" not in name}
REAL_MODELS |= {"ch_PP-OCRv4_det_infer.onnx": {"x": (1, 3, 96, 96)}}
REAL_MODELS |= dict.fromkeys(QUANTIZED_MODELS)


@pytest.fixture
def dumped(tmp_path):
    """Saves a model of one input `x`, and gives its path and ONNX Runtime's dump."""

    def run(nodes, x, outputs=("y",), **constants):
        onnx.save(make_model(nodes, {"x": x}, outputs, constants), tmp_path / "model.onnx")
        return tmp_path / "model.onnx", dump_of(tmp_path / "model.onnx", {"x": x})

    return run


@pytest.fixture
def command(twinfer_command, tmp_path):
    def run(model, dump, *options):
        write_arrays(tmp_path / "dump.npz", dump)
        return twinfer_command("compare", model, tmp_path / "dump.npz", *options)

    return run


@pytest.fixture
def dump(model_file):
    return dump_of(model_file, {"x": noise(1, 3, 6, 5)})


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def real_dump(name):
    path = model_source(name)
    network = read_model(path, REAL_MODELS[name])
    inputs = generate_inputs(network, 0)
    return path, network, inputs, dump_of(path, inputs)


def only(dump, *names):
    return {name: dump[name] for name in names}


def test_a_dump_settles_open_dimensions(command, tmp_path):
    path = save_model(tmp_path / "open.onnx", batch="N")
    dump = dump_of(path, {"x": noise(3, 3, 6, 5)})
    status, out, _ = command(path, dump)
    assert status == 0
    assert out.startswith("agree: ")
    assert "3 tensors" in out
    assert command(path, dump, "--shape", "x=2,3,6,5").status == 2
    assert "lacks the model's inputs 'x'" in command(path, only(dump, "third.out")).err


def test_a_fault_is_reported_with_its_node(command, model_file, dump, tmp_path):
    dump["second.out"][:, 8:] = 0
    assert command(model_file, dump, "--json", tmp_path / "report.json").status == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format_version"], report["verdict"]) == (1, "disagree")
    first = report["findings"][0]
    assert (first["kind"], first["nodes"], first["tensor"]) == ("value", ["second"], "second.out")


def test_a_short_report_says_that_only_the_last_column_is_wrong(dumped, command):
    model, dump = dumped(
        [make_node("MatMul", ["x", "w"], ["y"])], noise(64, 4096), w=noise(4096, 33)
    )
    assert command(model, dump).status == 0
    dump["y"][:, -1] += 10 * noise(64)
    status, out, _ = command(model, dump)
    assert status == 1
    assert "only the last column" in out
    assert len(out.splitlines()) < 10


def test_an_output_that_was_never_produced_does_not_pass(command, model_file, dump):
    del dump["third.out"]
    status, out, _ = command(model_file, dump)
    assert status == 4
    assert "add:    'third.out'" in out
    dump["first.out"] += 1
    assert command(model_file, dump).status == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: {}, ["'x'", "nothing"]),
        (lambda d: only(d, "third.out"), ["inputs 'x'", "'third.out'"]),
        (lambda d: only(d, "x"), ["nothing to judge", "'third.out'"]),
        (lambda d: only(d, "x") | {"w0": noise(8, 3, 3, 3)}, ["nothing to judge"]),
        (lambda d: only(d, "x") | {"fourth": d["x"]}, ["'fourth'", "nothing to judge"]),
        (lambda d: d | {"first.out": d["first.out"].astype("d") / 3}, ["'first.out' is float64"]),
        (lambda d: d | {"first.out": d["first.out"].astype("i")}, ["'first.out' is int32"]),
        (lambda d: d | {"x": d["x"][0]}, ["'x'", "rank"]),
        (lambda d: d | {"x": d["x"].astype(str)}, ["'x' must be float32", "it is str"]),
    ],
)
def test_a_dump_that_does_not_fit(command, model_file, dump, change, words):
    status, out, err = command(model_file, change(dump))
    assert (status, out) == (2, "")
    assert all(word in err for word in ["dump.npz", *words]), err


def test_a_dump_is_taken_as_it_comes(command, model_file, dump, tmp_path):
    (tmp_path / "names.json").write_text('{"theirs": "third.out"}')
    dump |= {"theirs": dump.pop("third.out"), "fourth": dump["x"]}
    dump["first.out"] = np.moveaxis(dump["first.out"], 1, -1)
    status, out, _ = command(model_file, dump, "--names", tmp_path / "names.json")
    assert status == 0
    assert "is called so: 'fourth'" in out
    assert "the other end: 'first.out'" in out
    assert "3 tensors" in out
    (tmp_path / "names.json").write_text("[]")
    assert "JSON object" in command(model_file, dump, "--names", tmp_path / "names.json").err


def test_a_wrong_extent_is_a_finding_at_its_node(model_file, dump):
    (finding,) = compare(model_file, dump | {"first.out": dump["first.out"][:, 1:]}).findings
    assert (finding.verdict, finding.nodes) == (Verdict.DISAGREE, ("first",))
    assert "[1, 7, 6, 5], not [1, 8, 6, 5]" in finding.message


def test_the_nodes_around_an_unknown_operator_are_judged(command, tmp_path):
    nodes = [
        make_node("Relu", ["x"], ["before"]),
        make_node("Mystery", ["before"], ["inner"], "odd", domain="vendor"),
        make_node("Neg", ["inner"], ["y"]),
    ]
    x, inner, path = noise(4, 5), noise(3, seed=1), tmp_path / "unknown.onnx"
    model = make_model(nodes, {"x": x}, ["y"])
    model.opset_import.append(onnx.helper.make_opsetid("vendor", 1))
    onnx.save(model, path)
    dump = {"x": x, "before": np.maximum(x, 0), "inner": inner, "y": -inner}
    status, out, _ = command(path, dump)
    assert status == 0
    assert "lacks them: Mystery 'odd'" in out
    for name in "before", "y":
        assert compare(model, dump | {name: -dump[name]}).findings[0].tensor == name
    assert compare(path, only(dump, "x", "inner", "y")).tensors_to_add == ["before"]
    status, _, err = command(path, only(dump, "x", "before", "y"))
    assert status == 2
    assert "add 'inner'" in err


def test_the_reports_of_a_dump(command, model_file, dump, tmp_path):
    dump["third.out"][:, -1] = 0
    paths = {kind: tmp_path / f"report.{kind}" for kind in ("json", "junit", "html")}
    flags = [word for kind, path in paths.items() for word in (f"--{kind}", path)]
    for _ in range(2):  # A report may replace its own kind.
        assert command(model_file, dump, "--arithmetic", "float16", *flags).status == 1
    report = json.loads(paths["json"].read_text())
    assert (report["arithmetic"], report["fits"]) == ("float16", None)
    sizes = report["tensors"][-1]["sampled"]
    assert sizes["drift"] > sizes["smallest_fault"] > sizes["expected"] > 0
    assert 'tests="3" failures="1"' in paths["junit"].read_text()
    assert "Observed against expected error" in paths["html"].read_text()
    assert "Where third.out is wrong" in paths["html"].read_text()


def test_an_unknown_arithmetic_gets_the_choices(command, model_file, dump):
    status, _, err = command(model_file, dump, "--arithmetic", "fp16")
    assert status == 2
    assert "tf32, float16" in err


def test_aliases_and_constants_are_judged_under_their_own_names(dumped):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Neg", ["w"], ["folded"]),
        make_node("Identity", ["x"], ["copy"]),
        make_node("Add", ["copy", "folded"], ["sum"]),
        make_node("Dropout", ["sum"], ["kept"]),
        make_node("Reshape", ["kept", "shape"], ["y"]),
    ]
    model, dump = dumped(nodes, noise(2, 5), w=noise(5))
    dump["w"] = noise(5)
    assert compare(model, dump).verdict is Verdict.AGREE
    assert compare(model, only(dump, "x", "kept", "y")).verdict is Verdict.AGREE
    for name in "shape", "w", "folded", "copy", "kept", "y":
        result = compare(model, dump | {name: dump[name] + 1})
        assert (result.verdict, result.findings[0].tensor) == (Verdict.DISAGREE, name)


def test_a_fault_in_a_deep_piece_asks_for_the_tensors_that_locate_it(dumped):
    names = ["x", *(f"t{i}" for i in range(7)), "y"]
    nodes = [make_node("MatMul", [a, "w"], [b]) for a, b in itertools.pairwise(names)]
    model, dump = dumped(nodes, noise(4, 128), w=noise(128, 128, seed=1) / 11)
    assert compare(model, only(dump, "y", "x")).verdict is Verdict.AGREE
    dump["y"][0, 0] += 0.1
    result = compare(model, only(dump, "y", "x"))
    assert (result.verdict, result.tensors_to_add) == (Verdict.DISAGREE, ["t1", "t3", "t5"])
    (finding,) = compare(model, only(dump, "y", "x", *result.tensors_to_add)).findings
    assert (finding.tensor, len(finding.nodes)) == ("y", 2)


@pytest.mark.parametrize("kind", ["Exp", "Sigmoid", "Tanh", "Erf", "Softmax", "Elu", "Softplus"])
def test_functions_may_have_an_absolute_error(dumped, kind):
    model, dump = dumped([make_node(kind, ["x"], ["y"])], np.linspace(-30, 9, 9999, dtype="f"))
    assert compare(model, dump).verdict is Verdict.AGREE
    dump["y"][0] += 3e-6
    assert compare(model, dump).verdict is Verdict.DISAGREE


def test_check_allows_no_absolute_error(dumped):
    model, dump = dumped([make_node("Sigmoid", ["x"], ["y"])], noise(50) - 30)
    dump["y"][:] = 0
    assert compare(model, dump).verdict is Verdict.AGREE
    (strict,) = ValueJudge(read_model(model), only(dump, "x")).step([(Derivation("y"), dump["y"])])
    assert strict.verdict is Verdict.DISAGREE


@pytest.mark.parametrize("kind", ["Exp", "Sigmoid"])
def test_a_magnified_absolute_error_does_not_pass(dumped, kind):
    nodes = [make_node(kind, ["x"], ["small"]), make_node("Mul", ["small", "w"], ["y"])]
    model, dump = dumped(nodes, noise(50) - 30, w=np.float32(1e13))
    result = compare(model, {"x": dump["x"], "y": np.zeros(50, np.float32)})
    assert (result.verdict, result.tensors_to_add) == (Verdict.INCONCLUSIVE, ["small"])


@pytest.mark.parametrize("width", [1000, 250_000])
def test_all_zeros_fail_against_a_wide_softmax(dumped, width):
    model, dump = dumped([make_node("Softmax", ["x"], ["y"])], noise(1, width) / 10)
    assert compare(model, dump).verdict is Verdict.AGREE
    dump["y"][:] = 0
    assert compare(model, dump).verdict is Verdict.DISAGREE


def test_a_runtime_may_round_a_function_of_constants_its_own_way(dumped):
    nodes = [
        make_node("Cos", ["angles"], ["table"]),
        make_node("Transpose", ["table"], ["turned"]),
        make_node("Mul", ["x", "turned"], ["y"]),
    ]
    angles = np.arange(64, dtype=np.float32).reshape(8, 8)
    model, dump = dumped(nodes, np.full((8, 8), 3, np.float32), angles=angles)

    def findings(table, *names):
        made = dump | {"table": table, "turned": table.T, "y": dump["x"] * table.T}
        return [finding.tensor for finding in compare(model, only(made, *names)).findings]

    exact = np.cos(np.float64(angles)).astype(np.float32)
    near, wrong = np.nextafter(exact, np.float32(2)), exact * np.float32(1.001)
    assert findings(near, *dump) == findings(near, "x", "y") == []
    assert (findings(wrong, *dump), findings(wrong, "x", "y")) == (["table"], ["y"])


def test_litert_may_compute_a_hard_swish_in_sixths(tmp_path):
    x = np.linspace(-8, 8, 1000, dtype=np.float32)
    content, inputs = single_operator("HARD_SWISH", Input(x))
    (model := tmp_path / "model.tflite").write_bytes(content)
    y = run_litert(content, inputs)["y0"]
    assert (y != x)[x > 3].any()
    assert compare(model, inputs | {"y0": y}).verdict is Verdict.AGREE
    y[-1] *= 1 + 2**-21
    assert compare(model, inputs | {"y0": y}).verdict is Verdict.DISAGREE


@pytest.mark.parametrize(("kind", "other"), [("ADD", -np.inf), ("SUB", -np.inf), ("MUL", 3e38)])
def test_litert_may_clamp_an_infinity_to_the_largest_float(kind, other, tmp_path):
    x, largest = np.float32([2, -3, 4, 5, 6]), np.finfo(np.float32).max
    content, inputs = single_operator(kind, Input(x), np.float32([other, other, 1, 2, 3]))
    (model := tmp_path / "model.tflite").write_bytes(content)
    y = run_litert(content, inputs)["y0"]
    assert (abs(y[:2]) == largest).all()
    result = compare(model, inputs | {"y0": y})
    assert result.verdict is Verdict.AGREE
    assert result.judgements[0].arithmetic == ("infinities clamped",)
    for at, wrong in [(0, -y[0]), (0, y[0] / 2), (2, largest)]:
        changed = y.copy()
        changed[at] = wrong
        assert compare(model, inputs | {"y0": changed}).verdict is Verdict.DISAGREE


def test_an_onnx_runtime_may_not_clamp_an_infinity(dumped):
    nodes = [make_node("Add", ["x", "mask"], ["y"])]
    model, dump = dumped(nodes, noise(3), mask=np.float32([0, -np.inf, 0]))
    assert compare(model, dump).verdict is Verdict.AGREE
    assert compare(model, dump | {"y": np.nan_to_num(dump["y"])}).verdict is Verdict.DISAGREE


def requantizations(*names):
    builder = NetworkBuilder()
    x = builder.input("x", (100, 64), "int32")
    constants = [builder.constant(np.int32(value)) for value in (1583594044, -3)]
    for name in names:
        x = builder.add(ops.Rescale(ops.Rounding.DOUBLE), x, *constants, name=name)
    builder.output(x)
    return builder.build(), np.arange(6400, dtype=np.int32).reshape(100, 64), 1583594044 / 2**34


@pytest.mark.parametrize(
    ("rule", "is_rounding"),
    [
        (np.rint, True),
        (lambda real: np.rint(real + 0.02), True),
        (lambda real: np.rint(real + 0.2), False),
        (np.floor, False),
        (lambda real: np.rint(real) + 1, False),
        (lambda real: np.rint(real) + (np.arange(64) == 63), False),
        (lambda real: np.rint(real) + (real == 0), False),
    ],
)
def test_any_rounding_accepts_only_rounding(rule, is_rounding):
    network, x, scale = requantizations("y")
    dump = {"x": x, "y": rule(x * scale).astype(np.int32)}
    (finding,) = compare(network, dump).findings
    assert ("another rounding rule" in finding.pattern) == is_rounding
    expected = Verdict.AGREE if is_rounding else Verdict.DISAGREE
    assert compare(network, dump, any_rounding=True).verdict is expected


def test_several_roundings_in_a_piece_are_sampled():
    network, x, scale = requantizations("middle", "y")
    y = np.rint(np.rint(x * scale) * scale).astype(np.int32)
    assert compare(network, {"x": x, "y": y}, any_rounding=True).verdict is Verdict.AGREE
    mixed = np.rint(np.rint(x * scale + 0.02) * scale - 0.02).astype(np.int32)
    result = compare(network, {"x": x, "y": mixed}, any_rounding=True)
    assert result.verdict is Verdict.AGREE
    assert result.judgements[0].sampled
    result = compare(network, {"x": x, "y": y + 1}, any_rounding=True)
    assert (result.verdict, result.tensors_to_add) == (Verdict.DISAGREE, ["middle"])


def test_a_table_may_rarely_be_off_by_one():
    builder, x = NetworkBuilder(), np.arange(256, dtype=np.int32)
    table = builder.constant((x > 231).astype(np.uint8))
    builder.output(
        builder.add(ops.Gather(0), table, builder.input("x", x.shape, x.dtype), name="y")
    )
    builder.set_quantization("y", Quantization((1 / 256,), (0,)))
    network = builder.build()
    y = evaluate_network(network, {"x": x})["y"]
    for got, verdict in (y + (x < 3), "agree"), (y + 2 * (x < 1), "disagree"), (0 * y, "disagree"):
        result = compare(network, {"x": x, "y": got.astype(np.uint8)}, any_rounding=True)
        assert result.verdict.value == verdict


def test_an_embedding_is_never_off_by_one():
    builder, x = NetworkBuilder(), np.arange(16, dtype=np.int32)
    y = np.arange(128, dtype=np.uint8).reshape(16, 8)
    indices = builder.input("x", x.shape, x.dtype)
    builder.output(builder.add(ops.Gather(0), builder.constant(y), indices, name="y"))
    builder.set_quantization("y", Quantization((1 / 256,), (0,)))
    result = compare(builder.build(), {"x": x, "y": y + (y < 8)}, any_rounding=True)
    assert result.verdict is Verdict.DISAGREE


@pytest.mark.parametrize("any_rounding", [False, True])
def test_saturated_pairs_of_products_are_not_rounding(dumped, any_rounding):
    random = np.random.default_rng(0)
    x, w = random.integers(0, 256, (8, 64), np.uint8), random.integers(-128, 128, (64, 8), np.int8)
    node = make_node("QLinearMatMul", ["x", "xs", "z", "w", "ws", "wz", "ys", "z"], ["y"])
    scales = dict(zip(("xs", "ws", "ys"), np.float32([1 / 64, 1 / 128, 1 / 2])))
    path, _ = dumped([node], x, w=w, z=np.uint8(128), wz=np.int8(0), **scales)
    pairs = (np.int64(x)[..., None] * w).reshape(8, 32, 2, 8).sum(2)
    for terms, verdict in (pairs, "agree"), (pairs.clip(-(2**15), 2**15 - 1), "disagree"):
        y = np.rint((terms.sum(1) - 128 * w.sum(0)) / 4096) + 128
        result = compare(path, {"x": x, "y": y.astype(np.uint8)}, any_rounding=any_rounding)
        assert result.verdict.value == verdict
    assert "saturation" in result.findings[0].pattern


def test_saturation_is_named_in_a_qdq_model(dumped):
    x, w = np.full((1, 3, 4, 4), 122, np.int8), np.full((2, 3, 2, 2), 127, np.int8)
    nodes = [
        make_node("DequantizeLinear", ["x", "s"], ["left"]),
        make_node("DequantizeLinear", ["w", "s"], ["right"]),
        make_node("Conv", ["left", "right"], ["y"]),
    ]
    path, _ = dumped(nodes, x, w=w, s=np.float32(1 / 64))
    y = np.full((1, 2, 3, 3), (6 * 32767 - 12 * 128 * 127) / 4096, np.float32)
    (finding,) = compare(path, {"x": x, "y": y}).findings
    assert "saturation" in finding.pattern


def test_saturation_is_named_in_a_convolution(dumped):
    x, w = np.full((1, 3, 4, 4), 250, np.uint8), np.full((2, 3, 2, 2), 100, np.int8)
    path, _ = dumped([make_node("ConvInteger", ["x", "w"], ["y"])], x, w=w)
    (finding,) = compare(path, {"x": x, "y": np.full((1, 2, 3, 3), 6 * 32767, np.int32)}).findings
    assert "saturation" in finding.pattern


@pytest.mark.full
@pytest.mark.parametrize("name", REAL_MODELS)
def test_no_false_alarm_on_real_models(name):
    path, network, _, dump = real_dump(name)
    result = compare(path, dump)
    assert result.findings == []
    assert len(result.judgements) >= sum(tensor in network.producers for tensor in dump) >= 10


@pytest.mark.full
@pytest.mark.parametrize("name", ["hand_recrop.tflite", "ch_ppocr_mobile_v2.0_cls_infer.onnx"])
def test_the_outputs_settle_a_real_model(name):
    path, network, inputs, dump = real_dump(name)
    sparse, (output,) = only(dump, *inputs, *network.outputs), network.outputs
    assert compare(path, sparse).verdict is Verdict.AGREE
    faulty = compare(path, sparse | {output: dump[output] * np.float32(1.001)})
    assert (faulty.verdict, faulty.fits) == (Verdict.DISAGREE, None)
    assert 0 < len(faulty.tensors_to_add) < len(dump) / 2


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in REAL_MODELS if name.endswith(".tflite")])
@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_litert_with_its_constants_and_with_its_default_kernels(command, name):
    path = model_source(name)
    inputs = generate_inputs(read_model(path), 0)
    everything = run_litert(Path(path).read_bytes(), inputs, every_tensor=True)
    assert command(path, everything).status == 0
    dump = dump_of(path, inputs, kernels="xnnpack")
    assert command(path, dump, "--rounding", "any").status == 0
    if name in QUANTIZED_MODELS and name != "ad01_int8.tflite":
        status, out, _ = command(path, dump)
        assert status == 1
        assert "another rounding rule: " in out
        assert "--rounding any" in out


@pytest.mark.full
def test_onnx_runtime_may_keep_float32_between_the_nodes_of_a_half_model(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with warnings.catch_warnings(action="ignore"):  # It warns of each constant that it clips.
        onnx.save(convert_float_to_float16(onnx.load(minilm("model.onnx"))), tmp_path / "m.onnx")
    inputs = {name: x[:, 88:104].copy() for name, x in minilm_inputs().items()}
    result = compare(tmp_path / "m.onnx", dump_of(str(tmp_path / "m.onnx"), inputs))
    assert (result.arithmetic, result.findings) == ("float16", [])
    assert len(result.judgements) > 300


def test_the_terminal_shows_both_ends_of_a_deep_piece_and_json_all_of_it(twinfer_command, tmp_path):
    nodes = [make_node("Sin", [f"t{n}"], [f"t{n + 1}"], f"n{n}") for n in range(70)]
    model, dump, report = (tmp_path / name for name in ("m.onnx", "d.npz", "r.json"))
    onnx.save(make_model(nodes, {"t0": (8,)}, ["t70"]), model)
    np.savez(dump, t0=np.ones(8, "float32"), t70=np.ones(8, "float32"))
    out = twinfer_command("compare", model, dump, "--json", report).out
    assert "  nodes:  n0, n1, n2, ..., n67, n68, n69 (70 in all)\n" in out
    assert json.loads(report.read_text())["findings"][0]["nodes"] == [x.name for x in nodes]
