"""Drivers that are not the wheel's PoCL, stood in for by descriptions and by planted faults."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import twinfer
from twinfer import DeviceError, ops
from twinfer_accel.devices import device as devices
from twinfer_accel.devices import discovery, identity, targets, trials, variables
from twinfer_accel.devices.discovery import DeviceEntry
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.cpu import team
from twinfer_accel.kernels.scalars import literal
from twinfer_harness.diffs.check import check
from twinfer_harness.reports import report
from twinfer_harness.verdict import Verdict

FP = cl.device_fp_config
EMBEDDED = {"profile": "EMBEDDED_PROFILE", "extensions": "cles_khr_int64"}


class Described(SimpleNamespace):
    __hash__ = object.__hash__


def described(name, type=cl.device_type.GPU, platform="Maker", **changes):
    fields = {
        "name": name,
        "type": type,
        "int_ptr": hash(name),
        "vendor": "Maker",
        "platform": Described(name=platform, vendor=platform, version=f"OpenCL 3.0 {platform}"),
        "version": "OpenCL 3.0",
        "opencl_c_version": "OpenCL C 1.2",
        "driver_version": "1",
        "profile": "FULL_PROFILE",
        "extensions": "",
        "available": True,
        "compiler_available": True,
        "endian_little": True,
        "single_fp_config": FP.INF_NAN | FP.ROUND_TO_NEAREST,
        "native_vector_width_float": 8,
        "max_compute_units": 2,
        "max_work_group_size": 256,
        "max_work_item_sizes": [256, 256, 256],
        "max_parameter_size": 1024,
        "local_mem_size": 32768,
    }
    return Described(**(fields | changes))


CPU = described("a CPU", cl.device_type.CPU)


@pytest.fixture
def install(monkeypatch):
    """Makes some described devices the only ones."""

    def only(*handles):
        platform = SimpleNamespace(get_devices=lambda: handles)
        monkeypatch.setattr(cl, "get_platforms", lambda: [platform])
        monkeypatch.setattr(discovery, "_list_once", discovery._list_once.__wrapped__)
        monkeypatch.delenv("TWINFER_DEVICE", raising=False)

    return only


def target_of(handle, kind="gpu"):
    context = SimpleNamespace(devices=[handle])
    return targets.target_of(DeviceEntry(kind, handle), context, trials.Way.LAUNCHED)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": "OpenCL 1.1 Mesa"}, "older than OpenCL 1.2"),
        ({"opencl_c_version": "OpenCL C 1.1"}, "older than OpenCL 1.2"),
        ({"compiler_available": False}, "no compiler"),
        ({"available": False}, "not available"),
        ({"endian_little": False}, "big-endian"),
        ({"profile": "EMBEDDED_PROFILE"}, "no 64-bit integers"),
        (EMBEDDED | {"single_fp_config": FP.ROUND_TO_NEAREST}, "no infinity"),
        (EMBEDDED | {"single_fp_config": FP.INF_NAN}, "do not round to nearest"),
    ],
)
def test_a_gpu_that_cannot_run_the_kernels_is_not_the_default(install, changes, cause):
    install(described("a GPU", **changes), CPU)
    assert [entry.name for entry in discovery.candidates(None)] == ["a CPU"]
    with pytest.raises(DeviceError, match=f"a GPU cannot be used: .*{cause}"):
        discovery.candidates("gpu")


def test_an_accelerator_comes_after_a_cpu_and_a_sound_embedded_gpu_before(install):
    emulator = described("an FPGA emulator", cl.device_type.ACCELERATOR, **EMBEDDED)
    install(emulator, CPU, described("a GPU", **EMBEDDED))
    assert [x.name for x in discovery.candidates(None)] == ["a GPU", "a CPU", "an FPGA emulator"]


def test_a_gpu_that_fails_its_trial_is_passed_over_once(install, monkeypatch, tmp_path):
    install(described("a GPU"), CPU)
    monkeypatch.setenv("TWINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "_passed_over", set())
    monkeypatch.setattr(devices, "open_entry", lambda entry, way: entry.name)
    faults = ["its driver crashed"]
    monkeypatch.setattr(trials, "fault_of", lambda entry, way: faults.pop())
    with pytest.warns(RuntimeWarning, match="a GPU fails a trial run: its driver crashed"):
        assert devices.open_device(None) == "a CPU"
    assert devices.open_device(None) == "a CPU"


@pytest.mark.full
@pytest.mark.skipif(not team.CALLER_LEADS, reason="code is called directly only on x86-64 Linux")
def test_a_way_that_crashes_in_its_trial_is_not_taken(require_device, tmp_path):
    require_device("cpu")
    code = """
import numpy as np, twinfer
b = twinfer.NetworkBuilder()
b.output(b.add(twinfer.ops.Softmax(1), b.input("x", [512, 64])), "y")
model = twinfer.load(b.build(), device="cpu")
print({float(model.run({"x": np.zeros((512, 64), "float32")})["y"].min()) for _ in range(4)})
"""
    # Only the helpers of a caller that runs the code itself read the clock.
    planted = {"POCL_EXTRA_BUILD_FLAGS": "-D__builtin_ia32_rdtsc()=(__builtin_trap(),0)"}
    environment = os.environ | planted | {"TWINFER_CACHE_DIR": str(tmp_path)}
    ended = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert ended.stdout.strip() == b"{0.015625}", ended.stderr


@pytest.mark.parametrize("flag", [0, FP.FMA])
def test_only_a_device_that_has_fma_is_asked_for_it(flag):
    code = Code(target_of(described("a GPU", single_fp_config=FP.INF_NAN | flag)))
    code.accumulate("total", "a", "b", np.dtype(np.float32))
    assert ("fma(" in code.finish("")[0].signature_and_body) == bool(flag)


def test_the_limits_of_a_device_are_read():
    target = target_of(described("a GPU", max_work_item_sizes=[64, 4, 4], max_parameter_size=256))
    assert (target.max_group, target.max_tensors) == (64, 12)
    small = described("a CPU", max_work_item_sizes=[32, 32, 32], local_mem_size=1024)
    emulated = target_of(small, "emulated")
    assert (emulated.max_group, emulated.local_bytes) == (32, 1024)


def test_kernels_keep_within_the_arguments_of_the_embedded_profile(gpu_device, monkeypatch):
    builder, add = twinfer.NetworkBuilder(), ops.Elementwise(ops.Function.ADD)
    xs = [builder.input(f"x{index}", (4,)) for index in range(20)]
    total = xs[0]
    for x in xs[1:]:
        total = builder.add(add, x, total)
    builder.output(total)
    builder.output(builder.add(ops.Concat(0), *xs, *xs))
    backend, sizes = twinfer.backend("opencl", gpu_device), []
    device, build = backend.device, backend.device.build

    def measure(kernels, apart=()):
        signatures = [kernel.signature_and_body.partition(")")[0] for kernel in kernels]
        sizes.extend(8 * (signature.count(",") + 1) for signature in signatures)
        return build(kernels)

    monkeypatch.setattr(device, "target", replace(device.target, argument_bytes=256))
    monkeypatch.setattr(device, "build", measure)
    assert check(builder.build(), backend).verdict is Verdict.AGREE
    assert 128 < max(sizes) <= 256


def test_devices_share_a_class_only_if_they_share_a_plan():
    def class_of(kind, **changes):
        handle = described("one name", **changes)
        return targets.device_class(DeviceEntry(kind, handle), target_of(handle, kind))

    # Baselines that users have kept call these "cpu", and a GPU by its name.
    assert class_of("cpu", platform="PoCL 3.1") == "cpu"
    assert class_of("cpu", platform="PoCL 7.1", max_compute_units=64) == "cpu"
    assert class_of("gpu") == "one name"
    others = [
        class_of("cpu", platform="Intel"),
        class_of("cpu", platform="Intel", max_compute_units=64),
        class_of("cpu", platform="rusticl"),
        class_of("gpu", platform="rusticl"),
    ]
    assert len({"cpu", "one name", *others}) == 6


@pytest.mark.parametrize(
    "name",
    [
        "POCL_EXTRA_BUILD_FLAGS",
        "POCL_LLVM_CPU_NAME",
        "CL_CONFIG_USE_FAST_RELAXED_MATH",
        "AMD_OCL_BUILD_OPTIONS_APPEND",
        "IGC_ExtraOCLOptions",
        "RUSTICL_FEATURES",
    ],
)
def test_the_cache_key_holds_a_drivers_variables_even_once_they_are_unset(name, monkeypatch):
    entry = DeviceEntry("gpu", described("a GPU"))
    monkeypatch.setattr(variables, "_history", [])
    plain = identity.cache_key(entry, "source")
    monkeypatch.setenv("POCL_CACHE_DIR", "elsewhere")
    assert identity.cache_key(entry, "source") == plain
    with monkeypatch.context() as patches:
        patches.setenv(name, "1")
        assert identity.cache_key(entry, "source") != plain
    assert identity.cache_key(entry, "source") != plain


def test_a_map_count_that_the_driver_does_not_keep_is_reported_as_unavailable(monkeypatch):
    builder = twinfer.NetworkBuilder()
    builder.output(builder.add(ops.Elementwise(ops.Function.NEG), builder.input("x", (4,))))
    backend = twinfer.backend("opencl", "emulated")
    assert report.as_json(check(builder.build(), backend), "model")["unavailable"] == []

    monkeypatch.setattr(cl.MemoryObjectHolder, "map_count", 0)
    assert check(builder.build(), backend).verdict is Verdict.DISAGREE
    monkeypatch.setattr(devices, "_open", {})
    result = check(builder.build(), twinfer.backend("opencl", "emulated"))
    assert result.verdict is Verdict.AGREE
    assert report.as_json(result, "model")["unavailable"] == ["the driver's map count"]
    assert "map count is unavailable" in "".join(report.as_lines(result, "model", ""))


def test_a_map_count_that_falls_after_its_event_is_no_finding(monkeypatch):
    builder = twinfer.NetworkBuilder()
    builder.output(builder.add(ops.Elementwise(ops.Function.NEG), builder.input("x", (4,))))
    backend = twinfer.backend("opencl", "emulated")
    true_count, last = cl.MemoryObjectHolder.map_count.fget, {}

    def late_count(memory):
        """The first reading after a fall still has the former count."""
        former, last[memory.int_ptr] = last.get(memory.int_ptr, 0), true_count(memory)
        return max(former, last[memory.int_ptr])

    monkeypatch.setattr(cl.MemoryObjectHolder, "map_count", property(late_count))
    assert check(builder.build(), backend).verdict is Verdict.AGREE


@pytest.mark.parametrize("legacy", ["1.13", "1.21", "1.25"])
def test_literals_are_exact_whatever_numpy_is_told_to_print(legacy):
    with np.printoptions(legacy=legacy, precision=2, suppress=True):
        assert literal(1.0000049, np.dtype("float32")) == "1.0000049f"
        assert literal(0.1 + 0.2, np.dtype("float64")) == "(double)(0.30000000000000004)"
