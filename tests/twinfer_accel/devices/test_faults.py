"""Faults around a device: each gives a clear error or carries on, and the process stays usable."""

import ctypes
import os
import platform
import subprocess
import sys
import threading

import numpy as np
import pytest

import twinfer
from twinfer import DeviceError, ops
from twinfer_accel.devices import advice
from twinfer_accel.devices.cache import ProgramCache
from twinfer_accel.devices.compiler import Compiler
from twinfer_accel.execution.cpu.queue import thread_pool_of
from twinfer_accel.kernels.cpu import team

PRELUDE = """
import os, numpy as np, twinfer
def network():
    b = twinfer.NetworkBuilder()
    y = b.add(twinfer.ops.Softmax(1), b.input("x", [64, 64]))
    b.output(b.add(twinfer.ops.Softmax(0), y), "y")
    return b.build()
def run(model):
    return set(model.run({"x": np.zeros((64, 64), "float32")})["y"].flat) == {1 / 64}
"""
LOAD_AND_RUN = "print(run(twinfer.load(network(), device='cpu')))"


@pytest.fixture(autouse=True)
def cpu(require_device):
    require_device("cpu")


def start(code, cache=None, **environment):
    environment = os.environ | environment | ({"TWINFER_CACHE_DIR": str(cache)} if cache else {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code], env=environment, **pipes)


def printed(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out.strip()


def entries(cache):
    return {path.name: path.stat().st_ino for path in cache.glob("twinfer-binaries/*.bin")}


def broken_linker(folder):
    (folder / "ld").write_text("#!/bin/sh\necho 'ld: cannot find -lgcc' >&2\nexit 1\n")
    (folder / "ld").chmod(0o755)
    return str(folder)


def test_a_second_process_builds_nothing_and_a_damaged_entry_is_rebuilt(tmp_path):
    assert printed(start(LOAD_AND_RUN, tmp_path)) == "True"
    first = entries(tmp_path)
    assert printed(start(LOAD_AND_RUN, tmp_path, PATH=broken_linker(tmp_path))) == "True"
    assert entries(tmp_path) == first != {}
    for path in tmp_path.glob("twinfer-binaries/*run_steps.bin"):
        path.write_bytes(path.read_bytes()[:-2000])
    assert printed(start(LOAD_AND_RUN, tmp_path)) == "True"
    assert entries(tmp_path).keys() == first.keys()
    assert entries(tmp_path) != first
    assert not list(tmp_path.glob("twinfer-scratch-*"))


@pytest.mark.full
def test_processes_share_a_cold_cache_and_build_in_children(tmp_path):
    code = """
from twinfer_accel.devices import compiler, device
device._BYTES_PER_BUILDER, compiler.builders = 1, lambda: 2
model = twinfer.load(network(), device='cpu')
print(all(run(model) for _ in range(5)), len(twinfer.backend('opencl', 'cpu').device._programs))
print(os.times().children_user > 0.3)
"""
    (tmp_path / "twinfer-scratch-killed").mkdir()
    os.utime(tmp_path / "twinfer-scratch-killed", (0, 0))
    results = [printed(process).split() for process in [start(code, tmp_path) for _ in range(3)]]
    assert [words[:2] for words in results] == [["True", "2"]] * 3
    assert "True" in [words[2] for words in results]
    assert [path.name for path in tmp_path.iterdir()] == ["twinfer-binaries"]
    assert len(entries(tmp_path)) == 6


@pytest.mark.full
def test_an_unusable_cache_folder_only_warns(tmp_path):
    (tmp_path / "file").touch()
    out, err = start(LOAD_AND_RUN, tmp_path / "file" / "cache").communicate()
    assert out.strip() == "True"
    assert err.count("RuntimeWarning: kernels will not be cached") == 1


@pytest.mark.full
def test_a_broken_linker_is_named_and_can_be_mended(tmp_path):
    code = f"""
try:
    twinfer.load(network(), device="cpu")
except twinfer.DeviceError as error:
    print(error)
os.environ["PATH"] = {os.environ["PATH"]!r}
{LOAD_AND_RUN}
"""
    message, result = printed(start(code, tmp_path, PATH=broken_linker(tmp_path))).splitlines()
    assert "cannot find -lgcc" in message
    assert advice.how_to_get_a_linker() in message
    assert result == "True"


@pytest.mark.full
def test_workers_that_are_all_work_groups_give_the_same_result():
    """The team as it runs away from Linux."""
    code = """
from twinfer_accel.kernels.cpu import team
team.CALLER_LEADS = False
model = twinfer.load(network(), device='cpu')
print(all(run(model) for _ in range(5)))
"""
    assert printed(start(code)) == "True"


def test_a_forked_child_is_refused_and_its_parent_carries_on():
    code = """
import sys
model = twinfer.load(network(), device='cpu')
[run(model) for _ in range(3)]
if not os.fork():
    for attempt in lambda: run(model), lambda: twinfer.load(network(), device='cpu'):
        try:
            attempt()
        except twinfer.DeviceError as error:
            print("spawn" in str(error))
    del model
    sys.exit(not run(twinfer.load(network(), 'reference')))
print(os.wait()[1], run(model))
"""
    assert printed(start(code)).split() == ["True", "True", "0", "True"]


@pytest.mark.full
def test_a_process_ends_while_daemon_threads_keep_running_a_model():
    code = """
import threading
model, runs = twinfer.load(network(), device='cpu'), threading.Semaphore(0)
def serve():
    while run(model):
        runs.release()
for _ in range(3):
    threading.Thread(target=serve, daemon=True).start()
print(all(runs.acquire() for _ in range(300)))
"""
    assert printed(start(code)) == "True"


def test_the_cache_drops_what_was_used_least_recently(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TWINFER_CACHE_MB", "1")
    cache, content = ProgramCache(), bytes(300_000)
    for age, key in enumerate("abc"):
        cache.write(key, content)
        os.utime(tmp_path / "twinfer-binaries" / f"{key}.bin", (age, age))
    assert cache.read("a") == content
    cache.write("d", content)
    assert sorted(entries(tmp_path)) == ["a.bin", "c.bin", "d.bin"]
    (tmp_path / "twinfer-binaries" / "a.bin").rename(tmp_path / "twinfer-binaries" / "e.bin")
    assert cache.read("e") is None


def test_another_drivers_binaries_are_cached_and_a_refused_one_is_rebuilt(tmp_path, monkeypatch):
    """PoCL stands in for a GPU's driver."""
    device = twinfer.backend("opencl", "cpu").device
    monkeypatch.setenv("TWINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(type(device.entry), "is_pocl", False)
    compiler, built = Compiler(device.entry, device.queue, is_team=False), []
    build = compiler.from_source
    monkeypatch.setattr(compiler, "from_source", lambda source: built.append(1) or build(source))
    source = "__kernel void one(__global int *x) { *x = 1; }"
    for builds in 1, 1, 2:
        if builds == 2:
            ProgramCache().write(
                next(tmp_path.glob("twinfer-binaries/*.bin")).stem, b"from another driver"
            )
        assert compiler.program(source, ["one"]).kernel("one").num_args == 1
        assert len(built) == builds
    with pytest.raises(DeviceError, match=r"cannot build .*failed-\w+\.cl"):
        compiler.program("nonsense", [])


def softmax(rows):
    builder = twinfer.NetworkBuilder()
    builder.output(builder.add(ops.Softmax(1), builder.input("x", [rows, 64])), "y")
    return builder.build()


X = {"x": np.zeros((256, 64), "float32")}


def test_a_full_disk_or_device_is_named(monkeypatch):
    model = twinfer.load(softmax(256), device="cpu")
    with monkeypatch.context() as patches:
        patches.setattr("twinfer_accel.devices.scratch._ROOM", 2**70)
        patches.setattr(twinfer.backend("opencl", "cpu").device, "max_allocation", 1000)
        with pytest.raises(DeviceError, match="is full"):
            twinfer.load(softmax(257), device="cpu")
        with pytest.raises(DeviceError, match="exceed the largest buffer"):
            model.run(X)
    assert (model.run(X)["y"] == 1 / 64).all()


@pytest.mark.skipif(not team.CALLER_LEADS, reason="callers have helpers only on Linux")
def test_helpers_are_launched_once_they_are_ready():
    backend = twinfer.backend("opencl", "cpu", threads=2)
    if backend.device.target.units < 2:
        pytest.skip("needs two cores")
    pool = thread_pool_of(backend.device)
    twinfer.load(softmax(256), backend).run(X)
    pool._preparing.join()
    assert (twinfer.load(softmax(256), backend).run(X)["y"] == 1 / 64).all()
    assert pool._launched


@pytest.mark.full
@pytest.mark.skipif(not team.CALLER_LEADS, reason="only on Linux does a caller run the steps")
def test_a_run_neither_takes_nor_changes_its_callers_rounding_mode():
    builder, libm = twinfer.NetworkBuilder(), ctypes.CDLL("libm.so.6")
    terms = (builder.input(name, [8]) for name in "ab")
    builder.output(builder.add(ops.Elementwise(ops.Function.ADD), *terms), "y")
    model = twinfer.load(builder.build(), device="cpu")
    inputs = {"a": np.ones(8, "float32"), "b": np.full(8, 2**-30, "float32")}
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    libm.fesetround(upward)
    try:
        found, own = model.run(inputs)["y"], inputs["a"] + inputs["b"]
    finally:
        libm.fesetround(0)
    assert (found == 1).all()
    assert (own > 1).all()


def test_a_thread_with_a_small_stack_can_run_a_model():
    model, results = twinfer.load(softmax(256), device="cpu"), []
    former = threading.stack_size(256 * 1024)
    try:
        thread = threading.Thread(target=lambda: results.extend(model.run(X) for _ in range(4)))
        thread.start()
    finally:
        threading.stack_size(former)
    thread.join()
    assert [(result["y"] == 1 / 64).all() for result in results] == [True] * 4


@pytest.mark.parametrize("earlier_runs", [0, 1, 3])
def test_an_interrupt_at_any_call_of_a_run_leaves_the_model_usable(earlier_runs):
    network, countdown = softmax(256), 0

    def interrupt(frame, event, argument):
        nonlocal countdown
        if event == "call" and frame.f_code.co_name != "__del__":
            countdown -= 1
            if not countdown:
                raise KeyboardInterrupt

    for calls in range(1, 10_000, 1 if earlier_runs else 3):
        model, countdown = twinfer.load(network, device="cpu"), calls
        for _ in range(earlier_runs):
            model.run(X)
        sys.setprofile(interrupt)
        try:
            model.run({"x": np.full((256, 64), np.nan, "float32")})
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert all((model.run(X)["y"] == 1 / 64).all() for _ in range(3))
        if countdown > 0:
            break
    assert calls > 10
