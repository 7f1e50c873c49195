"""With `accuracy_level` 4, a product rounds its left factor to bytes, and is held to just that."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import twinfer
from support.checking import assert_agrees
from support.onnx_models import make_model
from support.other_cpus import imitate
from twinfer_accel.kernels.code import Code
from twinfer_harness.compare import compare
from twinfer_harness.diffs.check import check
from twinfer_harness.inputs.language import decoders
from twinfer_harness.inputs.lengths import padded_case
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full

CPUS = {
    "avx2": {"lanes": 8, "registers": 16, "features": frozenset({"avx2"})},
    "avx512_vnni": {"lanes": 16, "registers": 32, "features": frozenset({"avx2", "avx512_vnni"})},
    "arm_dot": {"lanes": 4, "registers": 32, "features": frozenset({"asimddp"})},
}


def product(rows, depth, columns, block=32, has_zeros=False, level=4, gain=1):
    random, blocks = np.random.default_rng(0), depth // block
    constants = {
        "w": random.integers(0, 256, (columns, blocks, block // 2), np.uint8),
        "s": random.standard_normal((columns, blocks), np.float32) * gain,
    }
    constants["w"][0] = 255
    if has_zeros:
        constants["z"] = random.integers(0, 256, (columns, -(-blocks // 2)), np.uint8)
    sizes = {"K": depth, "N": columns, "block_size": block, "accuracy_level": level}
    node = helper.make_node(
        "MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **sizes
    )
    x = random.standard_normal((rows, depth), np.float32)
    x[0, :block] = 3
    model = make_model([node], {"x": x}, ["y"], constants)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, {"x": x}


def ways(result):
    return {way for _, judgement in result.judgements for way in judgement.arithmetic}


@pytest.fixture(params=["this", *CPUS])
def cpu(request, monkeypatch, require_device):
    if request.param in CPUS:
        imitate(monkeypatch, **CPUS[request.param])
    return require_device("cpu")


@pytest.mark.parametrize("sizes", [(1, 96, 77), (3, 48, 9, 16, True), (37, 256, 40, 128, True)])
def test_check_agrees_and_says_how(sizes, cpu):
    model, inputs = product(*sizes)
    result = assert_agrees(twinfer.read_model(model), cpu, inputs)
    has_instructions = twinfer.backend("opencl", cpu).sums_in_integers
    assert ways(result) == ({"factors in bytes"} if has_instructions else set())


def test_blocks_of_zeros_ties_and_extremes(require_device):
    model, inputs = product(9, 64, 16)
    x = inputs["x"]
    x[1], x[2, :32], x[3, 5], x[4, 40] = 0, 0, np.nan, np.inf
    x[5], x[6] = x[5] * 1e-35, x[6] * 1e30
    x[7] = np.resize([127, *np.arange(31) - 15.5], 64)
    assert_agrees(twinfer.read_model(model), require_device("cpu"), inputs)


def test_huge_terms_with_small_scales_stay_finite(require_device):
    model, inputs = product(2, 64, 16, gain=1e-4)
    assert_agrees(twinfer.read_model(model), require_device("cpu"), {"x": inputs["x"] * 2e37})


def test_a_runtime_may_round_for_only_some_products():
    (model, inputs), (exact, _) = (product(5, 128, 48, level=level) for level in (4, 0))
    total = outputs_of(model, inputs)["y"] + outputs_of(exact, inputs)["y"]
    first, second, add = model.graph.node[0], model.graph.node.add(), model.graph.node.add()
    second.CopyFrom(first)
    first.output[0], second.output[0] = "a", "b"
    add.CopyFrom(helper.make_node("Add", ["a", "b"], ["y"]))
    assert compare(model, inputs | {"y": total}).verdict is Verdict.AGREE
    assert compare(model, inputs | {"y": total * 1.05}).verdict is Verdict.DISAGREE


def test_a_backend_that_does_not_round_is_held_to_floats(gpu_device):
    model, inputs = product(3, 64, 16)
    assert not ways(assert_agrees(twinfer.read_model(model), gpu_device, inputs))


def test_a_step_that_is_a_little_too_large_is_caught(require_device, monkeypatch):
    imitate(monkeypatch, **CPUS["avx2"])
    line = Code.line
    monkeypatch.setattr(Code, "line", lambda x, text: line(x, text.replace("/ 127.0f", "/ 126.9f")))
    model, inputs = product(2, 64, 16)
    backend = twinfer.backend("opencl", require_device("cpu"))
    assert check(twinfer.read_model(model), backend, inputs).verdict is Verdict.DISAGREE


def outputs_of(model, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, inputs)))


def test_onnx_runtime_may_round_only_where_the_model_allows():
    (allowing, inputs), (strict, _) = (product(5, 128, 48, level=level) for level in (4, 0))
    outputs = outputs_of(allowing, inputs)
    assert compare(allowing, inputs | outputs).verdict is Verdict.AGREE
    assert compare(strict, inputs | outputs).verdict is Verdict.DISAGREE


SIZES = decoders.Sizes(vocabulary=70, layers=2, heads=4, groups=2, channels=16, hidden=96)


def prompt():
    model = decoders.decoder("onnxruntime", True, SIZES, accuracy_level=4)
    return model, decoders.tokens(0, 21, sizes=SIZES) | decoders.cache(0, sizes=SIZES)


def test_a_prompt_with_spare_rows(require_device):
    network, inputs = padded_case(*prompt())
    assert_agrees(network, require_device("cpu"), inputs)


def test_a_decoder_is_judged_from_its_outputs():
    model, inputs = prompt()
    dump = inputs | outputs_of(model, inputs)
    assert compare(model, dump).verdict is Verdict.AGREE
    assert compare(model, dump | {"logits": dump["logits"] * 1.05}).verdict is Verdict.DISAGREE
