"""`make bench`: the time from a new process to its first result, and its peak memory.

Every runtime reads the same .onnx file.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import twinfer
from twinfer.importers import zoo
from twinfer_harness.bench.entrants import available_threads
from twinfer_harness.diffs.check import distance

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

_PROGRAM = Path(__file__).with_name("first_result.py")


class Launcher:
    """Runs a zoo network in new processes, and checks each result against the reference's."""

    def __init__(self, folder, name, batch=1):
        self._folder, self._model = folder, folder / f"{name}.onnx"
        self._input, self._output = folder / f"input{batch}.npy", folder / "output.npy"
        self._model.write_bytes(zoo.generate(name).SerializeToString())
        image = np.random.default_rng(0).uniform(-1, 1, (1, 3, 224, 224)).astype(np.float32)
        np.save(self._input, image.repeat(batch, 0))
        reference = twinfer.load(self._model, "reference", shapes={"input": image.shape})
        (expected,) = reference.run({"input": image}).values()
        self._expected = expected.repeat(batch, 0)
        self.peak_mib = {}

    def seconds(self, runtime, runs=1, **variables):
        arguments = (runtime, self._model, self._input, self._output, available_threads(), runs)
        command = [sys.executable, _PROGRAM, *map(str, arguments)]
        start = time.monotonic()
        output = subprocess.check_output(command, env=os.environ | variables, text=True)
        finished, peak = map(float, output.split()[-2:])
        assert distance(np.load(self._output), self._expected) < 1e-3
        self.peak_mib[runtime] = peak / 1024
        return finished - start

    def cold_seconds(self, runtime, **variables):
        empty = tempfile.mkdtemp(dir=self._folder)
        caches = dict.fromkeys(("TWINFER_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME"), empty)
        return self.seconds(runtime, **caches, **variables)


def require(bench, package):
    if not importlib.util.find_spec(package):
        bench.missing(f"pip install {package}")


@pytest.mark.section("warm")
def test_warm_start(bench, tmp_path):
    require(bench, "onnxruntime")
    launcher = Launcher(tmp_path, "mobilenet_v2")
    launcher.seconds("twinfer")
    ours, theirs = bench.alternate(
        lambda: launcher.seconds("twinfer"), lambda: launcher.seconds("onnxruntime"), rounds=5
    )
    bench.row("zoo:mobilenet_v2", "ms", ours, theirs, theirs / ours)


@pytest.mark.section("cold")
def test_cold_start(bench, tmp_path):
    require(bench, "tinygrad")
    vendors = Path(os.environ.get("OCL_ICD_VENDORS", "/etc/OpenCL/vendors"))
    if not (driver := next(vendors.glob("pocl*.icd"), None)):
        bench.missing("apt install pocl-opencl-icd")
    launcher = Launcher(tmp_path, "mobilenet_v2")
    (no_drivers := tmp_path / "vendors").mkdir()
    # pyopencl always loads the wheel's PoCL, so each runtime sees only the PoCL meant for it.
    ours, theirs = bench.alternate(
        lambda: launcher.cold_seconds("twinfer", OCL_ICD_VENDORS=str(no_drivers)),
        lambda: launcher.cold_seconds("tinygrad", OCL_ICD_VENDORS=str(driver), DEV="CL"),
        rounds=1,
    )
    bench.row("zoo:mobilenet_v2", "ms", ours, theirs, theirs / ours)


@pytest.mark.section("memory")
def test_peak_memory(bench, tmp_path):
    require(bench, "onnxruntime")
    launcher = Launcher(tmp_path, "resnet50")
    launcher.seconds("twinfer")
    bench.alternate(
        lambda: launcher.seconds("twinfer", 3), lambda: launcher.seconds("onnxruntime", 3), rounds=1
    )
    ours, theirs = launcher.peak_mib["twinfer"], launcher.peak_mib["onnxruntime"]
    bench.row("zoo:resnet50", "MiB", ours, theirs, ours / theirs)


@pytest.mark.section("batch")
@pytest.mark.parametrize("name", ["mobilenet_v2", "resnet50"])
def test_batch_memory(name, bench, tmp_path):
    large, small = (Launcher(tmp_path, name, batch) for batch in (10, 1))
    for launcher in large, small:
        launcher.seconds("twinfer")
    bench.alternate(lambda: large.seconds("twinfer"), lambda: small.seconds("twinfer"), rounds=1)
    ten, one = large.peak_mib["twinfer"], small.peak_mib["twinfer"]
    bench.row(f"zoo:{name}, peak memory", "MiB", ten, one, ten / one)
