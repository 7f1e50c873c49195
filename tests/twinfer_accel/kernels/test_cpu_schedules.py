"""Each CPU schedule, with the tiles of each family of CPU. Clang builds any width on any CPU."""

from dataclasses import replace

import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from twinfer import DataLayout, ops
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer_accel.devices.cpu_target import second_level_cache
from twinfer_accel.kernels.cpu.tiles import choose_tile
from twinfer_accel.kernels.target import Target

SAME, UP = ((1, 1), (1, 1)), ops.ConvTranspose
FAMILIES = {"avx2": (8, 16), "avx512": (16, 32), "neon": (4, 32)}
SMALL_CACHE = 64 * 1024
"""So that small tensors take the schedules of large ones."""


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.full] * (name != "avx2")) for name in FAMILIES]
)
def cpu(request, monkeypatch):
    device, (lanes, registers) = twinfer.backend("opencl", "cpu").device, FAMILIES[request.param]
    limits = {"lanes": lanes, "registers": registers, "cache_bytes": SMALL_CACHE}
    monkeypatch.setattr(device, "target", replace(device.target, **limits))
    return "cpu"


def source_of(network):
    plan = twinfer.api.compiled.CompiledModel(
        network, [backend := twinfer.backend("opencl", "cpu")]
    ).plan
    return "".join(backend.write_code(step.group) for step in plan.steps if step.group)


def assert_agrees_through(mark, network, cpu):
    """`mark` is a name that only the schedule under test gives to a variable."""
    assert_agrees(network, cpu)
    assert mark in source_of(network)


def test_deep_products_in_blocks(cpu):
    s = Sketch()
    dense = s.add(ops.MatMul(), s.x(150, 768), s.w(768, 77))
    strided = s.conv(s.x(1, 23, 21, 128), 100, (3, 3), strides=(2, 2), pads=SAME)
    given = s.add(ops.MatMul(), s.x(190, 768), s.x(768, 45))
    assert_agrees_through("kept", s.done(dense, strided, given), cpu)


@pytest.mark.full
def test_tiles_along_lines(cpu):
    s = Sketch()
    first = s.conv(s.x(2, 3, 7, 45), 17, (3, 3), layout="NCHW", strides=(2, 2), pads=SAME)
    up = s.conv(s.x(1, 3, 23, 9), 11, (3, 3), strides=(2, 2), pads=((1, 0), (1, 1)), kind=UP)
    assert_agrees_through("line", s.done(first, up), cpu)


@pytest.mark.full
def test_depthwise_transposed_and_weights_given_at_run_time(cpu):
    s = Sketch()
    x, pads = s.x(2, 4, 5, 19), ((-1, 2), (2, -2))
    up = s.conv(x, 19, (3, 5), groups=19, strides=(4, 2), pads=pads, kind=UP)
    window = ops.Window((3, 3), pads=SAME)
    given = s.add(ops.Conv(window, 1, DataLayout.NHWC), s.x(1, 40, 41, 9), s.x(27, 9, 3, 3))
    assert_agrees_through("packed", s.done(up, given), cpu)


def test_depthwise_through_a_strip(cpu):
    s = Sketch()
    x = s.x(1, 109, 29, 21)
    y = s.conv(s.relu(s.conv(x, 21, (3, 3), groups=21, pads=SAME)), 53, (1, 1))
    assert_agrees_through("strip", s.done(y), cpu)


def test_small_groups_share_a_vector(cpu):
    """The last vector moves back, and a lone row is shared out."""
    s = Sketch()
    fours = s.conv(s.x(2, 3, 11, 20), 20, (3, 3), groups=5, strides=(1, 2), pads=SAME)
    doubled = s.conv(s.x(1, 37, 11), 22, (3,), groups=11, dilations=(2,), pads=((0, 3),))
    given = s.add(ops.Conv(ops.Window((2,)), 19, DataLayout.NHWC), s.x(1, 4, 57), s.x(19, 3, 2))
    assert_agrees(network := s.done(fours, doubled, given), cpu)
    assert "int tile" not in source_of(network)


def test_few_output_channels(cpu):
    s = Sketch()
    mask = s.f("sigmoid", s.conv(s.x(1, 3, 11, 48), 1, (2, 2), strides=(2, 2), kind=UP))
    padded = s.conv(s.x(2, 4, 19, 12), 2, (3, 3), strides=(1, 2), pads=SAME)
    overlapping = s.conv(s.x(1, 2, 9, 16), 2, (4, 4), strides=(2, 2), pads=SAME, kind=UP)
    network = s.done(mask, s.f("add", padded, s.x(2, 4, 10, 2)), overlapping)
    assert_agrees_through(".even", network, cpu)


def test_pixels_that_straddle_the_rows_of_a_slice(device):
    """The first pixel's channels lie side by side, and the second's do not."""
    s = Sketch()

    def image(height, width):
        rows = height * width * 4 // 6
        part = s.add(ops.Slice((0, 0), (1, 1), (rows, 6)), s.x(rows, 7))
        return s.add(ops.Reshape((1, height, width, 4)), part)

    one_tile, one_channel = s.conv(image(1, 3), 8, (1, 1)), s.conv(image(3, 12), 1, (3, 3))
    assert_agrees(s.done(one_tile, one_channel), device)


@pytest.mark.full
def test_winograd_as_each_cpu_chooses_it(cpu):
    s = Sketch()
    network = s.done(s.relu(s.conv(s.x(1, 45, 47, 50), 72, (3, 3), pads=SAME)))
    assert_agrees_through("halfway", network, cpu)


@pytest.mark.full
def test_rows_and_functions(cpu):
    s = Sketch()
    x = s.x(3, 83)
    rows = s.add(ops.Softmax(1), x), s.add(ops.Normalize((1,), 1e-5), x)
    assert_agrees_through("kept", s.done(*rows, s.f("erf", x), s.f("tanh", x)), cpu)


def test_pooling_with_lanes_along_the_window(device):
    s = Sketch()
    x, window = s.x(3, 53, 1), ops.Window((5,), dilations=(2,), pads=((3, 4),))
    pools = (kind(window, DataLayout.NHWC) for kind in (ops.MaxPool, ops.AveragePool))
    assert_agrees(s.done(*(s.add(pool, x) for pool in pools)), device)


def test_constant_powers_keep_their_special_values(device):
    s = Sketch()
    special = np.float32([0, 1, 1e-30, 1e15, 3e38, np.inf, np.nan])
    values = np.concatenate([special, -special, np.linspace(-9, 9, 50, dtype="float32")])
    x = s.input("x", values.shape)
    powers = (s.f("pow", x, s.constant(np.float32(power))) for power in (0.5, 0.75, 2, 3))
    assert_agrees(s.done(*powers), device, {"x": values})


@pytest.mark.parametrize(("lanes", "registers"), FAMILIES.values())
def test_a_large_product_fills_most_of_the_registers(lanes, registers):
    cpu = Target(is_cpu=True, lanes=lanes, units=2, max_group=1, local_bytes=0, registers=registers)
    tile = choose_tile(3136, 768, cpu)
    assert tile.lanes == lanes
    assert 0.7 * registers <= tile.rows * tile.vectors < registers


@pytest.mark.parametrize(
    ("size", "kibibytes"), [("1280K", 1280), ("16384K", 2048), ("0K", 128), ("?", 512)]
)
def test_the_cache_size_is_read_within_limits(size, kibibytes, tmp_path):
    for number, (level, text) in enumerate([(1, "48K"), (2, size), (3, "32768K")]):
        (folder := tmp_path / f"index{number}").mkdir()
        (folder / "level").write_text(f"{level}\n")
        (folder / "size").write_text(f"{text}\n")
    assert second_level_cache(tmp_path) == 1024 * kibibytes


def test_every_cpu_makes_one_plan(monkeypatch):
    """A baseline files all CPUs under one class."""
    backend, network, plans = (
        twinfer.backend("opencl", "cpu"),
        twinfer.read_model("zoo:mobilenet_v2"),
        [],
    )
    for lanes, units, cache_bytes in (4, 1, 2**17), (16, 192, 2**21):
        target = replace(backend.device.target, lanes=lanes, units=units, cache_bytes=cache_bytes)
        monkeypatch.setattr(backend.device, "target", target)
        plans.append(
            make_plan(optimize(network, [backend]), twinfer.ConstantMemoryStrategy(), builds=False)
        )
    assert plans[0].steps == plans[1].steps


@pytest.mark.full
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_waves_are_within_one_step_even_at_their_zeros(name, require_device):
    s, quarters = Sketch(), np.float32(np.arange(333_000) * (np.pi / 2))
    sizes = np.float32([*np.geomspace(1e-38, 5e5, 50_001), *quarters])
    near = np.concatenate([sizes, -sizes, np.float32([-0.0])])
    far = np.float32([2**19, 0.5, -1e9, 3e38, 1, np.inf, np.nan, 2, 1e6])
    results = (s.f(name, s.input(key, x.shape)) for key, x in (("near", near), ("far", far)))
    model = twinfer.load(s.done(*results), device=require_device("cpu"))
    got_near, got_far = model.run({"near": near, "far": far}).values()
    with np.errstate(invalid="ignore"):
        exact_near, exact_far = (np.float32(getattr(np, name)(x, dtype=float)) for x in (near, far))
    np.testing.assert_array_max_ulp(got_near, exact_near, 1)
    assert np.signbit(got_near[-1]) == (name == "sin")
    np.testing.assert_allclose(got_far, exact_far, rtol=5e-7)
