"""Choosing, repairing and caching for a device, each in a process of its own where it must be."""

import os
import subprocess
import sys

import pytest

from twinfer import DeviceError
from twinfer_accel.devices import advice, discovery, pocl
from twinfer_accel.devices.cpu_flags import cpu_flags

RUN_A_KERNEL = """
import numpy as np, twinfer
b = twinfer.NetworkBuilder()
b.output(b.add(twinfer.ops.Softmax(0), b.input("x", [32])), "y")
model = twinfer.load(b.build(), device="cpu")
print(model.run({"x": np.zeros(32, "float32")})["y"][0])
print(twinfer.backend("opencl", "cpu").device.entry.substituted_cpu)
"""

FORGET_THE_CPU = """
import pyopencl as cl
from twinfer_accel.devices import pocl
pocl.configure()
generic = b"generic"
for platform in cl.get_platforms():
    for device in platform.get_devices():
        if (slot := pocl.cpu_name_slot(device)) is not None:
            slot.value = generic
"""


def python(code, cache, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    environment = {**inherited, "TWINFER_CACHE_DIR": str(cache), **environment}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


@pytest.fixture
def wheel(require_device):
    require_device("cpu")
    if pocl.cpu_name_slot(discovery.candidates("cpu")[0].handle) is None:
        pytest.skip("the PoCL wheel is not installed")


def test_the_wheel_is_repaired_for_a_cpu_that_it_does_not_know(wheel, tmp_path):
    unrepaired = python(
        f"{FORGET_THE_CPU}pocl.repair = lambda device: None{RUN_A_KERNEL}", tmp_path
    )
    assert "unknown target CPU 'generic'" in unrepaired.stderr
    repaired = python(FORGET_THE_CPU + RUN_A_KERNEL, tmp_path)
    assert repaired.stdout.split() == ["0.03125", pocl.substitute_cpu(cpu_flags())]


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("sse2", "x86-64"),
        ("avx2 fma bmi2 f16c movbe avx512f", "haswell"),
        ("avx2 fma bmi2 f16c movbe avx512f avx512bw avx512cd avx512dq avx512vl", "skylake-avx512"),
    ],
)
def test_a_substitute_needs_all_its_flags(flags, name):
    assert pocl.substitute_cpu(frozenset(flags.split())) == name


def test_no_device_is_exit_3_with_an_install_command(tmp_path):
    code = """
import sys, pyopencl
pyopencl.get_platforms = lambda: []
sys.argv = ["twinfer", "devices"]
from twinfer_harness.cli import main
main()
"""
    ended = python(code, tmp_path, TWINFER_DEVICE="")
    assert ended.returncode == 3
    assert (
        ended.stderr == f"twinfer: there is no OpenCL device; {advice.how_to_get_a_cpu_device()}\n"
    )


@pytest.mark.parametrize("kind", ["cpu", "oclgrind"])
@pytest.mark.parametrize(("machine", "has_wheels"), [("x86_64", True), ("aarch64", False)])
def test_a_wheel_is_advised_only_where_there_is_one(kind, machine, has_wheels, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert ("pip install" in advice.how_to_get(kind)) == has_wheels


def test_a_missing_linker_is_named(wheel, tmp_path):
    ended = python(RUN_A_KERNEL, tmp_path, PATH=str(tmp_path))
    assert "DeviceError" in ended.stderr
    assert advice.how_to_get_a_linker() in ended.stderr


def test_choices(monkeypatch):
    entries = discovery.list_devices()
    monkeypatch.delenv("TWINFER_DEVICE", raising=False)
    assert {entry.kind for entry in discovery.candidates(None)} <= {"gpu", "cpu"}
    assert discovery.candidates(entries[0].name[2:9].upper())[0] == entries[0]
    assert discovery.candidates(0) == [entries[0]]
    monkeypatch.setenv("TWINFER_DEVICE", str(len(entries) - 1))
    assert discovery.candidates(None) == [entries[-1]]
    with pytest.raises(DeviceError, match="no device matches"):
        discovery.candidates(len(entries))
