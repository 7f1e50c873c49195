"""Tuning files, and the search that fills them."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops
from twinfer.compiler.options import options_for
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer_accel.devices import tuning_files
from twinfer_accel.devices.targets import PHONE
from twinfer_accel.kernels.generate import generate
from twinfer_accel.kernels.gpu import ptx
from twinfer_accel.kernels.gpu.hopper import fragments, instructions
from twinfer_accel.kernels.gpu.tiles import Layout, Problem, Unit
from twinfer_accel.kernels.gpu.tilings import legal_tile, ranked_tiles
from twinfer_accel.kernels.target import Target
from twinfer_accel.tuning.search import Search

H100 = Target(
    is_cpu=False,
    lanes=4,
    units=132,
    max_group=1024,
    local_bytes=48 * 1024,
    has_double=True,
    features=frozenset({*ptx.DEFINITIONS, instructions.WARPGROUPS, fragments.FEATURE}),
)
VERSION_1 = (
    '{"format_version": 1, "device": "Mali G7", "driver": "r4.1", "schedules": {"a": "4 8"}}'
)


def gpu(name="Mali G7", driver="r4.1"):
    return SimpleNamespace(name=name, handle=SimpleNamespace(driver_version=driver))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINFER_TUNING", str(tmp_path))
    return tmp_path / "mali-g7_r4.1.json"


def choices(network, target, monkeypatch, precision="float32"):
    backend = twinfer.backend("opencl", "emulated")
    monkeypatch.setattr(backend.device, "target", target)
    optimized = optimize(network, [backend], options=options_for([backend], precision))
    steps = make_plan(optimized, twinfer.ConstantMemoryStrategy(), builds=False).steps
    kernels = [kernel for step in steps if step.group for kernel, _ in generate(step.group, target)]
    return [kernel.choice for kernel in kernels if kernel.choice]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens(path, encoding):
    path.write_text(VERSION_1, encoding)
    assert tuning_files.schedules_of(gpu()) == {"a": (4, 8)}
    assert tuning_files.schedules_of(gpu("Mali G71")) == {}
    assert json.loads(tuning_files.as_text(gpu(), {"a": (4, 8)})) == json.loads(VERSION_1)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        "[" * 100_000,
        VERSION_1[:-9],
        VERSION_1.replace(": 1,", ": 2,"),
        VERSION_1.replace('"4 8"', "[4, 8]"),
        VERSION_1.replace("4 8", "4 -8"),
        VERSION_1.replace("Mali G7", "Adreno"),
    ],
    ids=range(8),
)
def test_a_damaged_file_is_ignored_but_never_overwritten(path, text):
    path.write_text(text)
    with pytest.warns(RuntimeWarning, match="is ignored"):
        assert tuning_files.schedules_of(gpu()) == {}
    assert tuning_files.to_extend(path, gpu()) == {}
    assert path.with_suffix(".ignored").read_text() == text


def test_another_drivers_file_is_stale(path):
    path.write_text(VERSION_1)
    with pytest.warns(RuntimeWarning, match=r"stale, made for the driver 'r4\.1'"):
        assert tuning_files.schedules_of(gpu(driver="r5")) == {}


def test_a_tuned_schedule_is_taken_only_if_it_is_legal(monkeypatch):
    s = Sketch()
    network = s.done(s.add(ops.MatMul(), s.x(70, 90), s.w(90, 50)))
    (default,) = choices(network, H100, monkeypatch)
    other = default.ranked()[-1]
    (tuned,) = choices(network, replace(H100, tuned={default.key: tuple(other)}), monkeypatch)
    assert tuned.chosen == other != default.chosen
    for illegal in (0,) * 8, (1, 2), other._replace(depth=10**6), other._replace(splits=5):
        with pytest.warns(RuntimeWarning, match="stale"):
            (kept,) = choices(network, replace(H100, tuned={default.key: illegal}), monkeypatch)
        assert kept.chosen == default.chosen


def test_the_search_spreads_out_and_then_closes_in():
    ranked = [(a, b, c) for a in range(3) for b in range(3) for c in range(3)]
    search = Search((0, 0, 0), ranked)
    assert [search.take(widely=True) for _ in range(2)] == [(0, 0, 0), (1, 1, 1)]
    search.record((0, 0, 0), 2.0)
    search.record((1, 1, 1), 1.0)
    assert search.take(widely=False) == (0, 1, 1)
    search.strike((1, 1, 1))
    assert search.best == (0, 0, 0)
    assert len({search.take(widely=False) for _ in range(30)} - {None}) == 24


def test_the_shipped_schedules_serve_any_driver_unless_tuning_is_off(path, monkeypatch):
    h100 = gpu("NVIDIA H100 PCIe", "1")
    assert tuning_files.schedules_of(h100)
    assert not tuning_files.schedules_of(gpu("NVIDIA H1000"))
    assert tuning_files.schedules_of(gpu("NVIDIA H200"))
    monkeypatch.setenv("TWINFER_TUNING", "off")
    assert not tuning_files.schedules_of(h100)


@pytest.mark.full
@pytest.mark.parametrize(("batch", "precision"), [(1, "float32"), (32, "float32"), (32, "float16")])
@pytest.mark.parametrize("model", ["zoo:mobilenet_v2", "zoo:resnet50"])
def test_the_shipped_schedules_still_fit_the_generators(path, monkeypatch, model, batch, precision):
    shipped = tuning_files.schedules_of(gpu("NVIDIA H100"))
    network = twinfer.read_model(model, {"input": (batch, 3, 224, 224)})
    for choice in choices(network, replace(H100, tuned=shipped), monkeypatch, precision):
        assert choice.chosen == shipped[choice.key]


@pytest.mark.parametrize("max_group", [1, 40, 128])
@pytest.mark.parametrize(("rows", "columns", "itemsize"), [(1, 4, 8), (2, 5, 8), (300, 70, 4)])
def test_every_ranked_tile_is_legal_within_tight_limits(max_group, rows, columns, itemsize):
    space = (
        Problem(Unit.SCALAR, 1, rows, columns, 900, itemsize, 6, False),
        replace(PHONE, max_group=max_group),
    )
    tiles = ranked_tiles(*space)
    assert all(legal_tile(*space, tile) == tile for tile in tiles)
    threads = [Layout(space[0], tile).threads for tile in tiles]
    assert min(max_group, 2) <= min(threads) <= max(threads) <= max_group
