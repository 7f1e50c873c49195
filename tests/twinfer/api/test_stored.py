"""Compiled models in the cache: what a warm load skips, what its key covers, and damage."""

import os
import stat
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import twinfer
from support.command_line import twinfer_command  # noqa: F401
from support.models import model_source
from twinfer.api.compiled import CompiledModel
from twinfer.api.stored import codec, models, plans
from twinfer.backends.weights import Weights
from twinfer_accel.backend import OpenCLBackend
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.inputs.language.decoders import decoder, tokens
from twinfer_harness.search.fuzz.generator import fuzz_case

X = {"x": np.arange(8, dtype=np.float32).reshape(2, 4)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, require_device):
    """An empty cache of models. Programs stay in the usual one."""
    require_device("cpu")
    initialise = models.ModelCache.__init__

    def elsewhere(self):
        initialise(self)
        self._folder = tmp_path / "models"

    monkeypatch.setenv("TWINFER_MODEL_CACHE_MB", "256")
    monkeypatch.setattr(models.ModelCache, "__init__", elsewhere)
    return tmp_path / "models"


def save(path, gain=1, rows="2", **settings):
    """y = x w, and the constant w."""
    proto = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[{rows}, 4] x) => (float[{rows}, 4] y, float[4, 4] w) {{ y = MatMul(x, w) }}
    """)
    proto.graph.initializer.append(numpy_helper.from_array(np.eye(4, dtype="f") * gain, "w"))
    onnx.save(proto, path, **settings)
    return path


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "model.onnx")


def load(path, **settings):
    return twinfer.load(path, device="cpu", **settings)


def assert_gain(model, gain, inputs=X):
    np.testing.assert_equal(model.run(inputs), {"y": inputs["x"] * gain, "w": np.eye(4) * gain})


def test_a_second_load_runs_from_the_cache(path, folder):
    cold, warm = load(path), load(path)
    assert (cold.is_from_cache, warm.is_from_cache) == (False, True)
    for _ in range(3):
        assert_gain(warm, 1)
    assert (warm.inputs, warm.outputs) == (cold.inputs, cold.outputs)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with pytest.raises(twinfer.BindingError, match="axis 0 is fixed at 2"):
        warm.run({"x": X["x"][:1]})


def test_a_restored_model_outlives_its_file_and_the_cache(tmp_path, folder):
    path = save(tmp_path / "model.onnx", rows="N")
    load(path).run(X)
    warm = load(path)
    assert_gain(warm, 1)
    save(path, gain=2, rows="N")
    for entry in folder.iterdir():
        entry.unlink()
    assert warm.is_from_cache
    assert all(step.nodes for step in warm.compiled.plan.steps if step.workload)
    warm.on_device().run()
    assert_gain(warm, 1, {"x": X["x"][:1]})


def test_the_key_covers_the_file_and_its_external_data(tmp_path):
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "weights"}
    for settings in {}, external:
        contents = set()
        for gain in 1, 2:
            (tmp_path / "weights").unlink(missing_ok=True)
            path = save(tmp_path / "model.onnx", gain, **settings)
            contents.add(path.read_bytes())
            assert_gain(load(path), gain)
            assert_gain(warm := load(path), gain)
            assert warm.is_from_cache
        assert len(contents) == (1 if settings else 2)
    (tmp_path / "weights").unlink()
    with pytest.raises(twinfer.ModelError, match="no such file"):
        load(path)


@pytest.mark.full
def test_the_key_covers_the_options_the_device_and_the_version(path, monkeypatch):
    class Altered(OpenCLBackend):
        pass

    load(path)
    assert not load(path, precision="float16").is_from_cache
    assert not twinfer.load(path, Altered("cpu")).is_from_cache
    with pytest.raises(twinfer.ModelError, match="max_rank"):
        load(path, limits=twinfer.Limits(max_rank=1))
    device = twinfer.backend("opencl", "cpu").device
    with monkeypatch.context() as patch:
        patch.setattr(device, "target", replace(device.target, units=7))
        assert not load(path).is_from_cache
    with monkeypatch.context() as patch:
        patch.setattr(models, "code_digest", lambda package: "another")
        assert not load(path).is_from_cache
    assert load(path).is_from_cache


@pytest.mark.full
@pytest.mark.parametrize("damage", ["a bit", "the end", "all", "the file"])
def test_a_damaged_entry_is_rebuilt(damage, path, folder):
    load(path)
    entries = sorted(folder.iterdir())
    assert len(entries) == 5
    for entry in entries:
        content = bytearray(entry.read_bytes())
        content[min(len(content) // 2, 130)] ^= 64
        entry.unlink()
        if damage != "the file":
            entry.write_bytes(content[: {"a bit": None, "the end": 100, "all": 0}[damage]])
        model = load(path)
        assert_gain(model, 1)
        assert_gain(model.compiled, 1)
        load(path)
        assert_gain(warm := load(path), 1)
        assert warm.is_from_cache
        assert sorted(folder.iterdir()) == entries


def test_a_changed_file_never_stands_in_for_a_damaged_copy(tmp_path, folder):
    path = save(tmp_path / "model.onnx", rows="N")
    load(path)
    warm = load(path)
    with max(folder.iterdir(), key=lambda entry: entry.stat().st_size).open("r+b") as copy:
        copy.write(b"damage")
    save(path, gain=2, rows="N")
    with pytest.raises(twinfer.ModelError, match="has changed, and its copy"):
        warm.run(X)


@pytest.mark.parametrize("variable", ["TWINFER_MODEL_CACHE_MB", "TWINFER_CACHE_MB"])
def test_the_cache_can_be_turned_off(variable, path, folder, monkeypatch):
    twinfer.backend("opencl", "cpu")
    monkeypatch.delenv("TWINFER_MODEL_CACHE_MB")
    monkeypatch.setenv(variable, "0")
    assert_gain(load(path), 1)
    assert not folder.exists()


@pytest.mark.parametrize("text", ['{"os:system":["true"]}', '{"twinfer.api.model:load":["x"]}'])
def test_an_entry_builds_only_records(text):
    with pytest.raises(ValueError, match="no encoded value"):
        codec.decode(f"[]\n{text}".encode())


@pytest.mark.full
def test_a_decoders_plans_share_one_copy_of_the_weights(tmp_path, folder):
    def generate(source):
        sequence = load(source).sequence()
        return [sequence.run(tokens(held, count)) for held, count in ((0, 5), (5, 1), (6, 1))]

    proto = decoder("onnxruntime", four_bit=True)
    onnx.save(proto, path := tmp_path / "decoder.onnx")
    expected = generate(proto)
    np.testing.assert_equal(generate(path), expected)
    packs = [
        x.stat().st_size for x in folder.iterdir() if not x.read_bytes().startswith(b"twinfer")
    ]
    assert sum(packs) < 2.5 * path.stat().st_size
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models.StoredModel, "read", None)
        np.testing.assert_equal(generate(path), expected)


@pytest.mark.full
def test_a_warm_start_imports_neither_the_format_nor_the_compiler(path):
    proto = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[8] x) => (bfloat16[8] y) { y = Cast <to = 16> (x) }
    """)
    onnx.save(proto, path)
    program = f"""if True:
        import sys, numpy, twinfer
        outputs = twinfer.load({str(path)!r}, device="cpu").run({{"x": numpy.ones(8, "f")}})
        slow = "onnx", "twinfer_accel.kernels.generate"
        print(float(outputs["y"].sum()), any(name in sys.modules for name in slow))
    """
    environment = os.environ | {"TWINFER_CACHE_DIR": str(path.parent / "cache")}
    said = [subprocess.check_output([sys.executable, "-c", program], env=environment) for _ in "12"]
    assert [x.split() for x in said] == [[b"8.0", b"True"], [b"8.0", b"False"]]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(8))
def test_any_plan_comes_back(seed):
    (network, inputs), backend = fuzz_case(seed), twinfer.backend("opencl", "cpu")
    model = CompiledModel(network, [backend])
    record, arrays = plans.record_of(model)
    copy = codec.decode(codec.encode(record))
    optimized, plan = plans.restored(copy, arrays, backend, model.optimized.options, Weights())
    np.testing.assert_equal(CompiledModel(optimized, plan=plan).run(inputs), model.run(inputs))


@pytest.mark.full
@pytest.mark.parametrize("name", ["kws_ref_model.tflite", "yunet_n_320_320.onnx"])
def test_a_real_model_comes_back(name):
    path = model_source(name)
    inputs = generate_inputs(twinfer.read_model(path), 0)
    cold = load(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OpenCLBackend, "create_workloads", None)
        warm = load(path)
    assert warm.is_from_cache
    np.testing.assert_equal(warm.run(inputs), cold.run(inputs))


@pytest.mark.full
def test_check_judges_the_entry_that_a_user_would_run(path, twinfer_command, monkeypatch):  # noqa: F811
    words = "check", path, "--device", "cpu", "--in-process", "--no-bisect"
    with monkeypatch.context() as patch:
        describe = OpenCLBackend.describe_workload
        patch.setattr(
            OpenCLBackend,
            "describe_workload",
            lambda *given: [(kernel, weights * 0) for kernel, weights in describe(*given)],
        )
        load(path)
    outcome = twinfer_command(*words)
    assert outcome.status == 1
    assert "the model from the cache gives other bits" in outcome.out
    outcome = twinfer_command("check", save(path, gain=2), *words[2:])
    assert outcome.status == 0
    assert "cached" in outcome.out
