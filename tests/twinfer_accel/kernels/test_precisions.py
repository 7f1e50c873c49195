"""The precisions tf32 and bfloat16, on both twins."""

import ml_dtypes
import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from support.gpu_bench import Bench
from twinfer import ops
from twinfer.compiler.options import options_for
from twinfer_accel.kernels import access
from twinfer_accel.kernels.gpu.attention.blocks import Block
from twinfer_accel.kernels.gpu.hopper import floats
from twinfer_accel.kernels.gpu.hopper.tiles import WarpgroupTile
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

SAME = ((1, 1), (1, 1))


def at(precision, backend):
    return {"options": options_for([backend], precision)}


def layers():
    s = Sketch()
    x = s.relu(
        s.conv(s.relu(s.conv(s.x(1, 9, 8, 8), 16, (3, 3), pads=SAME)), 24, (3, 3), pads=SAME)
    )
    row = s.add(ops.Reshape((1, 72 * 24)), x)
    return s.done(s.add(ops.Softmax(1), s.add(ops.MatMul(), row, s.w(72 * 24, 40))))


def attention():
    s = Sketch()
    q, k, v = (s.f("tanh", s.x(1, 20, 16)) for _ in range(3))
    weights = s.add(ops.Softmax(2), s.add(ops.MatMul(), q, s.add(ops.Transpose((0, 2, 1)), k)))
    return s.done(s.add(ops.Softmax(2), s.add(ops.MatMul(), weights, v)))


def product(terms=96):
    s = Sketch()
    return s.done(s.add(ops.MatMul(), s.x(70, terms), s.w(terms, 40)))


@pytest.mark.parametrize("name", ["reference", "opencl"])
def test_tensors_are_stored_as_the_nearest_bfloat16(name, main_device):
    backend = twinfer.backend(name, main_device if name == "opencl" else None)
    s = Sketch()
    largest = s.add(
        ops.Reduce(ops.Reduction.MAX, (1,)), s.f("neg", s.input("x", (8, 1), "float32"))
    )
    network = s.done(s.add(ops.CumSum(1), largest))
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1e30, -np.inf, 1e-39, 0.1, np.nan, np.nan])[:, None]
    x.view(np.uint32)[-1] = 0xFFFFFFFF
    (y,) = twinfer.load(network, backend, precision="bfloat16").run({"x": x}).values()
    np.testing.assert_array_equal(y, (-x).astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
def test_a_network_agrees(device, precision):
    backend = twinfer.backend("opencl", device)
    assert_agrees(layers(), backend, **at(precision, backend))


@pytest.mark.full
def test_stores_that_are_cut_short_are_caught(main_device, monkeypatch):
    backend, nearest = twinfer.backend("opencl", main_device), access._as_bfloat16

    def cut_short(code, value, width):
        lanes = width if width > 1 else ""
        return nearest(code, f"as_float{lanes}(as_uint{lanes}({value}) & 0xFFFC0000u)", width)

    monkeypatch.setattr(access, "_as_bfloat16", cut_short)
    assert check(layers(), backend, **at("bfloat16", backend)).verdict is Verdict.DISAGREE


@pytest.mark.full
@pytest.mark.parametrize(("network", "kind"), [(layers, WarpgroupTile), (attention, Block)])
def test_tensor_cores_multiply_bfloat16(gpu_device, monkeypatch, network, kind):
    bench = Bench(twinfer.backend("opencl", gpu_device), monkeypatch).with_warpgroups()
    bench.picking(0, lambda schedule: isinstance(schedule, kind))
    assert_agrees(network(), bench.backend, **at("bfloat16", bench.backend))
    assert any(isinstance(schedule, kind) for schedule in bench.chosen)


@pytest.mark.full
def test_tf32_passes_only_where_it_is_declared(gpu_device, monkeypatch):
    bench = Bench(twinfer.backend("opencl", gpu_device), monkeypatch).with_warpgroups()
    backend = bench.picking(0, lambda tile: isinstance(tile, WarpgroupTile)).backend
    options = at("tf32", backend)
    assert_agrees(product(), backend, **options)
    assert check(product(), backend, arithmetic="float32", **options).verdict is Verdict.DISAGREE
    coarser = floats.HIGH_PART.replace("0x1000 & 0XFFFFE000", "0x8000 & 0XFFFF0000")
    monkeypatch.setattr(floats, "HIGH_PART", coarser)
    assert check(product(64), backend, **options).verdict is Verdict.DISAGREE
