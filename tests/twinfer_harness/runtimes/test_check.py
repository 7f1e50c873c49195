"""`twinfer check` on other runtimes."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx.helper import make_node

from support import planted_runtimes
from support.control_flow_cases import tflite_accumulator
from support.models import FLOAT_MODELS, QUANTIZED_MODELS, model_source
from support.more_models import MINILM_SHAPES, minilm
from support.onnx_models import make_model
from twinfer import ops
from twinfer.importers.from_onnx import reader
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.cli.runtime_options import case_for
from twinfer_harness.compare import compare
from twinfer_harness.runtimes import Request, Session, registry
from twinfer_harness.runtimes.adapters import litert, onnx_runtime
from twinfer_harness.runtimes.adapters.onnx_runtime import OnnxRuntime
from twinfer_harness.search.runtimes.check import check_runtime
from twinfer_harness.verdict import Verdict

PLANTED = planted_runtimes.__file__
PLACES = "{model} {inputs} {outputs}"
RUNNER = Path(__file__).parents[3] / "examples/c_runner/runner.c"
SHORT_SENTENCE = [word for name in MINILM_SHAPES for word in ("--shape", f"{name}=1,16")]
needs_openvino = pytest.mark.skipif(
    not (importlib.util.find_spec("openvino") or os.environ.get("CI")), reason="needs openvino"
)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def node(kind, inputs, output, **attributes):
    return make_node(kind, inputs.split(), [output], output, **attributes)


def saved(tmp_path, nodes, inputs, constants=None, opset=17):
    model = make_model(nodes, inputs, [nodes[-1].output[0]], constants, opset)
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def python(code):
    return shlex.join([sys.executable, "-c", code, "{outputs}"])


def test_the_diffs_that_do_not_apply_never_agree(mlp, checked):
    flags = "--junit", "r.xml", "--html", "r.html", "--in-process"
    status, report = checked(mlp, "onnxruntime", *flags)
    assert (status, report["plan"], report["runtime_runs"]) == (0, None, 2)
    assert list(report["diffs"].values()) == ["agree", "not applicable", "not applicable"]
    assert len(ElementTree.parse("r.xml").findall(".//skipped")) == 2
    assert "Memory plan" not in Path("r.html").read_text()


def test_a_baseline_tells_options_apart(mlp, twinfer_command):
    words = "check", mlp, "--backend", "onnxruntime", "--in-process"
    assert twinfer_command(*words, "--save-baseline", "b.json").status == 0
    assert twinfer_command(*words, "--baseline", "b.json").status == 0
    other = twinfer_command(*words, "--baseline", "b.json", "--option", "optimization=none")
    assert (other.status, "has no entry" in other.err) == (2, True)


def test_a_fault_is_placed_at_its_node(mlp, checked):
    status, report = checked(mlp, f"{PLANTED}:lossy", "--in-process", node="matmul1")
    assert (status, report["findings"][0]["nodes"]) == (1, ["matmul1"])


def test_a_fault_that_leaves_the_class_unchanged_is_found(tmp_path, checked):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("ArgMax", "s", "y", axis=1)]
    path = saved(tmp_path, nodes, {"x": (2, 4)}, {"w": noise(4, 3), "b": np.float32([0, 99, 0])})
    status, report = checked(path, f"{PLANTED}:lossy", "--in-process", node="p")
    assert (status, report["findings"][0]["nodes"]) == (1, ["p"])


def test_a_fault_behind_a_saturated_sigmoid_is_found(tmp_path, checked):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("Sigmoid", "s", "y")]
    path = saved(tmp_path, nodes, {"x": (2, 4)}, {"w": noise(4, 3), "b": np.float32([-30] * 3)})
    status, report = checked(path, f"{PLANTED}:lossy", "--in-process", node="p")
    assert (status, report["findings"][0]["nodes"]) == (1, ["p"])


def test_a_class_alone_is_no_evidence(tmp_path, checked):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("ArgMax", "s", "y", axis=1)]
    path = saved(tmp_path, nodes, {"x": (2, 4)}, {"w": noise(4, 3), "b": np.float32([0, 99, 0])})
    status, report = checked(path, f"{PLANTED}:only_whole", "--in-process", whole=str(path))
    assert (status, "too few different values" in report["findings"][0]["message"]) == (4, True)


@pytest.mark.full
def test_a_runtime_of_one_model_gets_no_place(mlp, checked, twinfer_command):
    backend = f"{PLANTED}:only_whole"
    status, report = checked(mlp, backend, "--in-process", whole=mlp, node="matmul1")
    assert (status, report["findings"][0]["tensor"]) == (1, onnx.load(mlp).graph.output[0].name)
    assert "only the whole model" in report["notes"][0]
    flags = f"--backend={backend}", f"--option=whole={mlp}", "--option=node=matmul1", "--in-process"
    assert twinfer_command("reduce", mlp, *flags).status == 2


def test_a_function_is_judged_on_its_second_call_too(mlp, twinfer_command):
    flags = f"--backend={PLANTED}:wrong_when_repeated", "--in-process", "--no-bisect", "--timeout=7"
    ended = twinfer_command("check", mlp, *flags)
    assert (ended.status, "--timeout 7" in ended.out) == (1, True)


def test_a_fault_in_a_fusion_is_not_lost(mlp, checked):
    fault = {"node": "matmul1", "follower": "relu1"}
    status, report = checked(mlp, f"{PLANTED}:lossy", "--in-process", "--html", "r.html", **fault)
    assert (status, report["findings"][0]["nodes"]) == (1, ["matmul1", "add1", "relu1"])
    assert "lies in a fusion" in Path("r.html").read_text()


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "flags", "fused"),
    [
        (
            "minilm",
            SHORT_SENTENCE,
            [f"/encoder/layer.4/output/dense/{x}" for x in ("MatMul", "Add")],
        ),
    ],
)
def test_a_fusion_of_a_real_model_is_placed_in_few_runs(model, flags, fused, checked):
    model = minilm("model.onnx") if model == "minilm" else model
    status, report = checked(model, f"{PLANTED}:lossy", *flags, node=fused[0], follower=fused[-1])
    assert (status, report["findings"][0]["nodes"]) == (1, fused)
    assert report["runtime_runs"] <= 25


@pytest.mark.full
@pytest.mark.parametrize(
    ("how", "words", "nodes"),
    [
        ("crash", "crashed: SIGSEGV.*about to fail", 1),
        ("raise", "failed: RuntimeError: no kernel image", 1),
        ("hang", "hung: .*about to fail", 9),
    ],
)
def test_a_runtime_that_dies_is_a_finding(how, words, nodes, mlp, checked):
    timeout = 3 if how == "hang" else 60
    status, report = checked(mlp, f"{PLANTED}:dying", "--timeout", timeout, node="add1", how=how)
    (finding,) = report["findings"]
    assert (status, len(finding["nodes"]), "add1" in finding["nodes"]) == (1, nodes, True)
    assert re.search(words, finding["message"])


@pytest.mark.full
def test_a_crash_that_does_not_recur_is_inconclusive(mlp, checked):
    status, report = checked(mlp, f"{PLANTED}:crashing_once", marker="crashed")
    assert (status, "did not recur" in report["findings"][0]["message"]) == (4, True)


def test_an_undeclared_arithmetic_is_named(model_file, checked):
    status, report = checked(model_file, f"{PLANTED}:in_half", "--in-process")
    assert (status, report["fits"] in ("float16", "tf32")) == (1, True)
    status, report = checked(
        model_file, f"{PLANTED}:in_half", "--in-process", "--arithmetic", "float16"
    )
    assert (status, report["arithmetic"]) == (0, "float16")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: [np.moveaxis(y, 1, -1)], "gave float32[1, "),
        (lambda y: [y[0]], "its shape is ["),
        (lambda y: [y.astype(np.int32)], "wrong type"),
        (lambda y: [y, y], "gave 2 outputs"),
        (lambda y: {}, "gave no output"),
    ],
)
def test_an_output_of_the_wrong_form_is_a_finding(change, words, model_file):
    def run(path, inputs):
        return change(planted_runtimes.honest(path, inputs)[0])

    result = check_runtime(model_file, run, in_process=True)
    assert result.verdict is Verdict.DISAGREE
    assert words in result.findings[0].message


def test_a_runtime_cannot_change_the_inputs_that_it_is_judged_on(model_file):
    def run(path, inputs):
        inputs["x"] *= 2
        return planted_runtimes.honest(path, inputs)

    assert check_runtime(model_file, run, in_process=True).verdict is Verdict.DISAGREE


class Stale(OnnxRuntime):
    def load(self, request):
        session, factors = super().load(request), iter([1, 2])
        return Session(lambda inputs: [y * k for k in [next(factors)] for y in session.run(inputs)])


def test_a_registered_runtime_is_judged_on_its_second_run_too(mlp, checked, monkeypatch):
    class Entry:
        load = staticmethod(lambda: Stale)

    class Entries(list):
        names = ("stale",)

    monkeypatch.setattr(registry, "entry_points", lambda **selection: Entries([Entry]))
    status, report = checked(mlp, "stale", "--in-process", "--no-bisect")
    assert (status, "its second does not" in report["notes"][0]) == (1, True)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import sys; sys.exit('out of SRAM')", "status 1; its last words: out of SRAM"),
        ("import os; os.abort()", "crashed: SIGABRT"),
        ("print('done')", "wrote no output 0.npy or 0.bin; its last words: done"),
        ("import sys; open(sys.argv[1] + '/0.bin', 'w').write('four')", "wrote 4 bytes to 0.bin"),
        ("import sys; open(sys.argv[1] + '/0.npy', 'w').write('four')", "wrote a damaged output"),
    ],
)
def test_a_failing_program_is_a_finding(code, words, mlp, checked):
    status, report = checked(mlp, "command", "--no-bisect", "--in-process", run=python(code))
    assert (status, words in report["findings"][0]["message"]) == (1, True)


@pytest.mark.full
def test_a_hung_program_ends_with_all_that_it_started(mlp, checked):
    line = "sh -c '(sleep 2; touch survived) & wait' {outputs}"
    status, report = checked(mlp, "command", "--timeout", 0.5, run=line)
    time.sleep(2.5)
    assert (status, "hung" in report["findings"][0]["message"]) == (1, True)
    assert not Path("survived").exists()


@pytest.mark.full
def test_the_c_program_reads_raw_files_with_fixed_shapes(mlp, checked):
    model = onnx.load(mlp)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, "a $b {inputs}.onnx")
    for name, flags, nodes in ("right", [], []), ("wrong", ["-DFAULTY"], [["matmul1"]]):
        subprocess.run(["cc", *flags, "-o", name, RUNNER], check=True)
        _, report = checked(
            "a $b {inputs}.onnx", "command", "--shape", "x=5,32", run=f"./{name} {PLACES}"
        )
        assert [finding["nodes"] for finding in report["findings"]] == nodes


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--backend onnxruntime --option colour=red", 2, "has no option 'colour'"),
        ("--backend onnxruntime --option optimization=most", 2, "is one of none, basic"),
        ("--backend onnxruntime --option threads=many", 2, "is a whole number"),
        ("--backend onnxruntime --option custom_ops=absent.so", 2, "--option custom_ops"),
        ("--backend onnxruntime --option threads", 2, "takes KEY=VALUE"),
        ("--backend onnxruntime --option threads=1 --option threads=2", 2, "two values"),
        ("--backend onnxruntime --device abacus", 3, "has no provider 'abacus'"),
        ("--backend onnxruntime --backend reference", 2, "only once"),
        ("--backend onnxruntime --precision float16", 2, "--arithmetic"),
        ("--backend litert", 2, "reads only .tflite"),
        ("--backend command", 2, "run=./runner"),
        ("--backend command --option run=true", 2, "folder for its outputs"),
        ("--backend command --option 'run=./absent {outputs}'", 2, "cannot start ./absent"),
        ("--backend command --option \"run=sh -c 'exit 77' {outputs}\"", 2, "status 77"),
        ("--backend absent.py:run", 2, "cannot load the function"),
        ("--backend shlex:quote --option mod=1", 2, "does not take these arguments"),
        ("--backend reference --option threads=1", 2, "not for the backend reference"),
    ],
)
def test_a_bad_setting_is_no_finding(words, status, message, mlp, twinfer_command):
    ended = twinfer_command("check", mlp, "--in-process", *shlex.split(words))
    assert (ended.status, message in ended.err) == (status, True)


def test_a_missing_runtime_gets_the_line_that_installs_it(mlp, twinfer_command, monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "module", "not_installed")
    ended = twinfer_command("check", mlp, "--backend", "onnxruntime")
    assert (ended.status, "pip install 'twinfer[onnxruntime]'" in ended.err) == (3, True)
    ended = twinfer_command("check", mlp, "--backend", "reference", "--in-process")
    assert (ended.status, "second opinion: none" in ended.out) == (0, True)


def test_the_nodes_around_an_unknown_operator_are_judged(tmp_path, checked):
    inverse = node("Inverse", "p", "d", domain="com.microsoft")
    nodes = [node("MatMul", "x w", "p"), inverse, node("MatMul", "d v", "y")]
    model = make_model(nodes, {"x": (4, 4)}, ["y"], {"w": noise(4, 4), "v": noise(4, 3)})
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path := tmp_path / "model.onnx")
    status, report = checked(path, "onnxruntime", "--in-process")
    assert (status, "Inverse" in report["notes"][0]) == (0, True)
    status, report = checked(path, f"{PLANTED}:lossy", "--in-process", node="y")
    assert (status, report["findings"][0]["nodes"]) == (1, ["y"])


@pytest.mark.parametrize("backend", ["reference", "onnxruntime"])
def test_a_wrong_import_is_inconclusive_at_its_node(backend, tmp_path, checked, monkeypatch):
    nodes = [node("Neg", "x", "a"), node("Softplus", "a", "soft"), node("Exp", "soft", "y")]
    path = saved(tmp_path, nodes, {"x": (3, 4)})
    assert checked(path, backend, "--in-process")[0] == 0
    monkeypatch.setitem(reader.LOWERINGS, "Softplus", reader.LOWERINGS["Relu"])
    status, report = checked(path, backend, "--in-process")
    assert (status, [finding["nodes"] for finding in report["findings"]]) == (4, [["soft"]])


def test_a_model_with_variables_may_give_another_second_result(tmp_path, checked):
    (path := tmp_path / "model.tflite").write_bytes(tflite_accumulator())
    assert checked(path, "litert", "--in-process")[0] == 0
    status, report = checked(path, "reference", "--in-process")
    assert (status, report["second_opinion"].endswith("alike")) == (0, True)


IDLE_LIBRARY = """
    #include <stdlib.h>
    static int prepare(void *context, void *delegate) { return 0; }
    void *tflite_plugin_create_delegate() {
        void **delegate = calloc(16, sizeof(void *));
        delegate[1] = prepare;
        return delegate;
    }
    void tflite_plugin_destroy_delegate(void *delegate) { free(delegate); }
    void *RegisterCustomOps(void *options, void *api) { return NULL; }
"""


@pytest.mark.full
def test_a_delegate_that_takes_no_node_proves_nothing(mlp, checked):
    Path("idle.c").write_text(IDLE_LIBRARY)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "idle.so", "idle.c"], check=True)
    model = model_source("pretrainedResnet.tflite")
    status, report = checked(model, "litert", delegate="./idle.so")
    assert (status, report["steps"]) == (4, {"on_backend": 0, "total": 16})
    assert checked(mlp, "onnxruntime", custom_ops="idle.so")[0] == 0


@pytest.mark.full
def test_the_nodes_of_a_delegate_and_of_a_provider_are_counted(mlp):
    interpreter = Interpreter(model_source("pretrainedResnet.tflite"))
    interpreter.allocate_tensors()
    assert litert._coverage(interpreter) == (16, 16)
    runtime = OnnxRuntime("onnxruntime", {"session.record_ep_graph_assignment_info": "1"})
    session = runtime.unoptimised()._session(Request(Path(mlp), {}, {}), 3)
    assert onnx_runtime._coverage(session, "CPUExecutionProvider") == (9, 9)
    assert onnx_runtime._coverage(session, "CUDAExecutionProvider").is_none


def layer_norm_without_keepdims(tmp_path):
    norm = [
        node("ReduceMean", "p", "mean", axes=[-1], keepdims=0),
        node("Sub", "p mean", "centred"),
        node("Pow", "centred two", "squares"),
        node("ReduceMean", "squares", "variance", axes=[-1], keepdims=0),
        node("Add", "variance epsilon", "sum"),
        node("Sqrt", "sum", "root"),
        node("Div", "centred root", "normal"),
        node("Mul", "normal gain", "scaled"),
        node("Add", "scaled bias", "shifted"),
    ]
    nodes = [node("MatMul", "x w", "p"), *norm, node("MatMul", "shifted w", "y")]
    constants = {"two": np.float32(2), "epsilon": np.float32(1e-5), "w": noise(16, 16)}
    constants |= {"gain": noise(16), "bias": noise(16) + 1}
    return saved(tmp_path, nodes, {"x": (16, 16)}, constants), [each.name for each in norm]


@pytest.mark.full
def test_a_live_fault_gets_its_fused_nodes_and_a_cure_that_works(tmp_path, checked):
    path, norm = layer_norm_without_keepdims(tmp_path)
    status, report = checked(path, "onnxruntime")
    if status == 0:
        x = {"x": noise(16, 16)}
        (got,) = planted_runtimes.honest(path, x)
        (right,) = onnx.reference.ReferenceEvaluator(str(path)).run(None, x)
        np.testing.assert_allclose(got, right, atol=1e-3)
        pytest.skip("this ONNX Runtime has mended the fault")
    assert report["findings"][0]["nodes"] == norm
    assert "LayerNormFusion" in report["cures"][0]
    assert checked(path, "onnxruntime", "--option", report["cures"][0])[0] == 0


@pytest.mark.full
def test_an_approximation_on_request_is_placed_and_cured(checked):
    option = "optimization.enable_gelu_approximation"
    status, report = checked(minilm("model.onnx"), "onnxruntime", *SHORT_SENTENCE, **{option: "1"})
    assert status == 1
    assert all("intermediate_act_fn" in name for name in report["findings"][0]["nodes"])
    assert {f"without {option}", "disable=GeluApproximation"} <= set(report["cures"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [
        ("version-RFB-320.onnx", "onnxruntime", {}),
        ("ch_ppocr_mobile_v2.0_cls_infer.onnx", "onnxruntime", {"enable_mem_pattern": "0"}),
        ("face_detection_short_range.tflite", "litert", {}),
        *((name, "litert", {}) for name in QUANTIZED_MODELS[:4]),
        ("kws_ref_model.tflite", "litert", {"kernels": "reference"}),
        pytest.param("ch_ppocr_mobile_v2.0_cls_infer.onnx", "openvino", {}, marks=needs_openvino),
        pytest.param("pretrainedResnet.tflite", "openvino", {"threads": "1"}, marks=needs_openvino),
    ],
)
def test_real_models_agree(name, backend, settings, checked):
    shapes = FLOAT_MODELS.get(name) or {}
    flags = [word for x, shape in shapes.items() for word in ("--shape", f"{x}={shape}")]
    assert checked(model_source(name), backend, *flags, **settings)[0] == 0


@pytest.mark.full
@needs_openvino
@pytest.mark.parametrize(("words", "status"), [("--device ABACUS", 3), ("--option COLOUR=red", 2)])
def test_openvino_refuses_bad_settings(words, status, mlp, twinfer_command):
    assert twinfer_command("check", mlp, "--backend", "openvino", *words.split()).status == status


@pytest.mark.full
@needs_openvino
def test_no_runtime_starts_its_telemetry(mlp):
    code = """if True:
        import os, sys
        from twinfer_harness.search.runtimes.check import check_runtime

        def watch(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
            if event.startswith("socket."):
                os._exit(9)

        os.environ.pop("ORT_DISABLE_TELEMETRY", None)
        sys.addaudithook(watch)
        for name in "openvino", "onnxruntime":
            assert check_runtime("mlp.onnx", name, in_process=True).verdict.value == "agree"
        assert not [name for name, module in sys.modules.items() if module and "telemetry" in name]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.full
@pytest.mark.parametrize("layers", [3, 5])
def test_a_rounding_rule_of_its_own_agrees_over_several_layers(layers):
    """Samples that only repeat a few named rules would make its worst element look a fault."""
    whole = case_for(model_source("mobilenet_v2_1.0_224_quant.tflite"), None, None, 0, None, None)
    case, random = whole.piece(whole.steps[:layers]), np.random.default_rng(0)
    values = {**case.network.constants, **case.inputs}
    for each in case.network.nodes:
        operands = [values[name] for name in each.inputs]
        if isinstance(each.op, ops.Rescale):
            sums, multiplier, shift = operands
            real = sums * np.ldexp(multiplier.astype(float), shift - 31)
            values[each.output] = np.int32(np.rint(real + random.uniform(-1, 1, real.shape) / 300))
        else:
            values.update(zip(each.outputs, evaluate(each.op, operands)))
    (name,) = case.file.outputs
    for error, verdict in (0, Verdict.AGREE), (8, Verdict.DISAGREE):
        y = values[case.network.outputs[name]].copy()
        y[..., 3] ^= error
        with case.request(litert.LiteRt("litert")) as request:
            result = compare(request.path, {**case.inputs, name: y}, any_rounding=True)
        assert result.verdict is verdict


def test_a_space_after_a_comma_is_no_part_of_an_optimiser_s_name():
    runtime = OnnxRuntime("onnxruntime").with_options({"disable": "ConvBNFusion, GemmSumFusion,"})
    assert "disabled_optimizers=['ConvBNFusion', 'GemmSumFusion']" in runtime.script()
