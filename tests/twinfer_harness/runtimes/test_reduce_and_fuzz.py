"""`twinfer reduce` and `twinfer fuzz` on other runtimes."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import planted_runtimes
from support.models import model_source
from twinfer_harness.runtimes.files import open_file
from twinfer_harness.search.runtimes.fuzz.generator import PATTERNS, onnx_case

PLANTED = planted_runtimes.__file__
WITHOUT_TWINFER = (
    "import runpy, sys; sys.modules.update(twinfer=None, twinfer_harness=None); "
    "runpy.run_path(sys.argv[1])"
)


def script_status(name):
    ended = subprocess.run([sys.executable, "-c", WITHOUT_TWINFER, name], capture_output=True)
    assert b"Traceback" not in ended.stderr, ended.stderr
    return ended.returncode


def kinds(path):
    return [node.kind for node in open_file(path).nodes]


def test_nodes_and_axes_shrink(mlp, twinfer_command):
    flags = f"--backend={PLANTED}:lossy", "--option=node=matmul1", "--option=follower=add1"
    for _ in "made", "replaced":
        assert (
            twinfer_command("reduce", mlp, *flags, "--in-process", "--output", "bug.onnx").status
            == 1
        )
    onnx.checker.check_model("bug.onnx", full_check=True)
    assert kinds("bug.onnx") == ["MatMul", "Add"]
    assert [x.size <= 3 for x in np.load("bug.npz").values()] == [True]
    assert (
        twinfer_command("check", "bug.onnx", *flags, "--in-process", "--input", "bug.npz").status
        == 1
    )


@pytest.mark.full
def test_a_script_fails_while_its_runtime_ends_the_process(mlp, twinfer_command):
    flags = f"--backend={PLANTED}:leaving", "--seconds=0", "--output=bug.onnx"
    assert twinfer_command("reduce", mlp, *flags).status == 1
    assert script_status("bug.py") == 1


def test_no_other_file_is_replaced(mlp, twinfer_command):
    Path("other.onnx").write_bytes(Path(mlp).read_bytes())
    Path("bug.py").write_text("print('mine')")
    for name in "mine", "yours.expected":
        np.savez(f"{name}.npz", x=np.ones(3))
    for output in mlp, "other.onnx", "bug.onnx", "test_bug.py", "mine.onnx", "yours.onnx":
        ended = twinfer_command("reduce", mlp, "--backend", "onnxruntime", "--output", output)
        assert ended.status == 2
    ended = twinfer_command("reduce", mlp, "--backend", "onnxruntime", "--in-process")
    assert (ended.status, "nothing to reduce" in ended.out) == (0, True)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["command", "function"])
def test_the_script_fails_until_the_fault_is_mended(backend, model_file, mlp, twinfer_command):
    Path("runtime.py").write_text(Path(PLANTED).read_text())
    line = shlex.join([sys.executable, "runtime.py", "{model}", "{inputs}", "{outputs}", "second"])
    flags = ["--backend=runtime.py:lossy", "--option=node=second"]
    if backend == "command":
        flags = ["--backend=command", f"--option=run={line}"]
    assert twinfer_command("reduce", model_file, *flags).status == 1
    assert (kinds("reduced.onnx"), Path("reduced.onnx").stat().st_size < 1000) == (["Conv"], True)
    assert script_status("reduced.py") == 1
    Path("runtime.py").write_text(Path(PLANTED).read_text().replace("values[-1] = 0", "pass"))
    assert script_status("reduced.py") == 0


@pytest.mark.full
def test_a_tflite_file_is_cut_to_the_guilty_operator(mlp, twinfer_command):
    """XNNPACK has a rounding rule of its own, which `--rounding exact` forbids."""
    model = model_source("mobilenet_v2_1.0_224_quant.tflite")
    ended = twinfer_command("reduce", model, "--backend", "litert", "--rounding", "exact")
    assert (ended.status, kinds("reduced.tflite")) == (1, ["CONV_2D"])
    assert Path("reduced.tflite").stat().st_size < 4000
    assert script_status("reduced.py") == 1
    script = Path("reduced.py")
    script.write_text(script.read_text().replace("AUTO", "BUILTIN_REF"))
    assert script_status("reduced.py") == 0


@pytest.mark.full
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_the_script_of_a_real_runtime_runs(backend, model_file, mlp, twinfer_command, monkeypatch):
    """A fault planted in the reference makes any runtime disagree."""
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    from twinfer.importers.from_onnx import reader
    from twinfer_harness.search.runtimes import check

    monkeypatch.setitem(reader.LOWERINGS, "Relu", reader.LOWERINGS["Abs"])
    monkeypatch.setattr(check, "standard_opinion", lambda examiner, case: None)
    ended = twinfer_command("reduce", mlp, "--backend", backend, "--option", "threads=1")
    assert (ended.status, kinds("reduced.onnx")) == (1, ["Relu"])
    assert "onnx.reference does not give the expected outputs" in ended.out
    assert script_status("reduced.py") == 1


@pytest.mark.full
def test_fuzzed_models_are_valid_and_repeatable():
    seen = set()
    for seed in range(8 * len(PATTERNS)):
        case = onnx_case(seed)
        onnx.checker.check_model(case.file.proto, full_check=True)
        assert case.file.content() == onnx_case(seed).file.content()
        seen.update(node.kind for node in case.steps)
    assert {"Erf", "Softmax", "Pad", "Conv", "QuantizeLinear", "Transpose"} <= seen


@pytest.mark.full
def test_rare_near_misses_still_make_a_model():
    assert all(onnx_case(seed).steps for seed in range(500, 1000))


@pytest.mark.full
def test_unoptimised_kernels_raise_no_false_alarm(twinfer_command):
    flags = "--backend=onnxruntime", "--option=optimization=none", "--option=threads=1"
    ended = twinfer_command("fuzz", "--cases", 200, *flags)
    assert (ended.status, "200 agree" in ended.out) == (0, True)


@pytest.mark.full
def test_rewrites_that_only_round_differently_raise_no_false_alarm(twinfer_command):
    """OpenVINO has other forms for hard-swish, and for dequantising."""
    if not importlib.util.find_spec("openvino"):
        pytest.skip("needs openvino")
    models = [f"fuzz:{seed}" for seed in (115, 453, 655, 1060, 1130)]
    assert twinfer_command("check", *models, "--backend", "openvino").status == 0


@pytest.mark.full
def test_fuzz_finds_a_fusion_that_ignores_a_detail(mlp, twinfer_command):
    Path("careless.py").write_text(
        "import onnx\n"
        "from onnx.reference import ReferenceEvaluator\n"
        "def run(path, inputs):\n"
        "    model = onnx.version_converter.convert_version(onnx.load(path), 21)\n"
        "    for node in model.graph.node:\n"
        "        if node.op_type == 'Gemm':\n"
        "            node.attribute[0].f = 1\n"
        "    return ReferenceEvaluator(model).run(None, inputs)\n"
    )
    first = [each.__name__ for each in PATTERNS].index("gemm")
    shard = f"{first + 1}/{len(PATTERNS)}"
    flags = "--cases", 12 * len(PATTERNS), "--shard", shard, "--backend", "careless.py:run"
    ended = twinfer_command("fuzz", *flags)
    assert (ended.status, "in Gemm: wrong results, as onnx.reference" in ended.out) == (1, True)
    again = re.search("again:  twinfer (.*)", ended.out)[1]
    assert twinfer_command(*shlex.split(again)).status == 1


def test_fuzz_refuses_a_runtime_that_reads_no_onnx(twinfer_command):
    ended = twinfer_command("fuzz", "--backend", "litert")
    assert (ended.status, "does not read" in ended.err) == (2, True)
