"""Products on Hopper's warpgroups, at sizes that no tile divides."""

import numpy as np
import pytest

import twinfer
from support import warpgroups
from support.checking import Sketch, assert_agrees
from support.gpu_bench import Bench
from twinfer import ops
from twinfer_accel.devices import probe
from twinfer_accel.kernels.code import Code
from twinfer_accel.kernels.gpu.hopper import floats, instructions, trial
from twinfer_accel.kernels.gpu.hopper.tiles import WarpgroupTile
from twinfer_harness.diffs.check import check
from twinfer_harness.verdict import Verdict

SAME = ((1, 1), (1, 1))


def on_warpgroups(device, monkeypatch, seed, wanted=lambda tile: True):
    bench = Bench(twinfer.backend("opencl", device), monkeypatch).with_warpgroups()
    return bench.picking(seed, lambda tile: isinstance(tile, WarpgroupTile) and wanted(tile))


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_terms_that_are_split_over_groups(gpu_device, monkeypatch, dtype):
    bench, s = on_warpgroups(gpu_device, monkeypatch, 0, lambda tile: tile.splits == 2), Sketch()
    product = s.add(ops.MatMul(), s.x(64, 408, dtype=dtype), s.w(408, 40, dtype=dtype))
    assert_agrees(s.done(s.relu(product)), bench.backend)
    assert {tile.splits for tile in bench.chosen} == {2}


def halves(s, *shape):
    return s.x(*shape, dtype="float16")


def product():
    s = Sketch()
    return s.done(s.add(ops.MatMul(), halves(s, 300, 136), s.w(136, 24, dtype="float16")))


def convolutions():
    s = Sketch()
    x, narrow = halves(s, 2, 9, 11, 24), halves(s, 1, 6, 5, 16)
    return s.done(
        s.relu(s.f("add", s.conv(x, 72, (3, 3), pads=SAME), halves(s, 2, 9, 11, 72))),
        s.conv(halves(s, 3, 13, 9, 32), 70, (3, 2), groups=2, strides=(2, 1), dilations=(1, 2)),
        s.conv(narrow, 20, (3, 3), kind=ops.ConvTranspose, strides=(2, 2), pads=SAME),
    )


def projections():
    """Siblings that share panels, one of them stored head by head."""
    s = Sketch()
    x = halves(s, 2, 70, 72)
    first, *others = (s.add(ops.MatMul(), x, s.w(72, n, dtype="float16")) for n in (64, 12, 40))
    heads = s.add(ops.Transpose((0, 2, 1, 3)), s.add(ops.Reshape((2, 70, 4, 16)), first))
    return s.done(heads, *others)


def float_layers():
    """Rows that are copied by chunks, siblings, and a first layer that is gathered from planes."""
    s = Sketch()
    x, image = s.x(2, 35, 132), s.add(ops.Transpose((0, 2, 3, 1)), s.x(1, 3, 19, 17))
    return s.done(
        *(s.add(ops.MatMul(), x, s.w(132, n)) for n in (40, 6)),
        s.relu(s.conv(image, 20, (7, 7), strides=(2, 2), pads=((3, 3), (3, 3)))),
        s.conv(s.x(1, 9, 11, 32), 70, (3, 3), groups=2, pads=SAME),
    )


def dense(weights):
    s = Sketch()
    x = s.input("x", (64, len(weights)), "float32")
    return s.done(s.add(ops.MatMul(), x, s.constant(np.float32(weights))))


def hard_floats(kind, terms=floats.FEWEST_TERMS):
    """A left factor and weights."""
    random = np.random.default_rng(0)
    x, w = random.standard_normal((64, terms)), random.standard_normal((terms, 32))
    match kind:
        case "positive":
            x, w = 1 + abs(x) / 64, 1 + abs(w) / 64
        case "one large term":
            x, w = abs(x), abs(w)
            x[:, 0] *= 2**16
        case "all magnitudes":
            x, w = x * np.logspace(-44, 30, 64)[:, None], w * np.logspace(-6, 4, 32)
        case "tiny weights":
            x, w = x * 1e10, w * np.logspace(-42, -30, 32)
        case "not finite":
            x[:4, 5], x[1, 70], w[5, :3] = (np.inf, np.inf, -np.inf, np.nan), np.inf, (0, 1, -2)
        case "huge":
            x, w = abs(x), abs(w) * np.repeat([1e-3, 10], 16)
            x[6, 9], x[7], w[9, 16:] = np.finfo(np.float32).max, 2e37, 2
    return np.float32(x), w


def test_two_teams_take_tiles_in_turn(gpu_device, monkeypatch):
    wanted = WarpgroupTile(2, 1, 64, 32)
    bench = on_warpgroups(gpu_device, monkeypatch, 0, lambda tile: tile == wanted)
    assert_agrees(product(), bench.backend)
    assert set(bench.chosen) == {wanted}


@pytest.mark.full
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("network", [convolutions, projections, float_layers])
def test_any_tile_gives_the_product(gpu_device, monkeypatch, network, seed):
    bench = on_warpgroups(gpu_device, monkeypatch, seed)
    assert_agrees(network(), bench.backend)
    assert {type(tile) for tile in bench.chosen} == {WarpgroupTile}


@pytest.mark.full
@pytest.mark.parametrize(
    "kind", ["positive", "one large term", "all magnitudes", "tiny weights", "not finite", "huge"]
)
def test_split_floats_keep_the_bounds_of_float32(gpu_device, monkeypatch, kind):
    bench, (x, weights) = on_warpgroups(gpu_device, monkeypatch, 0), hard_floats(kind)
    assert_agrees(dense(weights), bench.backend, {"x": x})
    assert isinstance(bench.chosen[-1], WarpgroupTile)


@pytest.mark.full
def test_weights_without_their_low_parts_are_caught(gpu_device, monkeypatch):
    bench, parts = on_warpgroups(gpu_device, monkeypatch, 0), floats.parts
    monkeypatch.setattr(floats, "parts", lambda weights: (parts(weights)[0], 0 * weights))
    assert check(dense(hard_floats("plain")[1]), bench.backend).verdict is Verdict.DISAGREE


@pytest.mark.full
@pytest.mark.parametrize(("terms", "weight"), [(120, 1), (128, np.inf), (128, 3.402e38)])
def test_short_sums_and_huge_weights_are_not_split(monkeypatch, terms, weight):
    bench, (_, weights) = on_warpgroups("emulated", monkeypatch, 0), hard_floats("plain", terms)
    weights[3, 4] = weight
    twinfer.load(dense(weights), bench.backend)
    assert bench.kinds() == {"scalar+async"}


@pytest.mark.full
@pytest.mark.parametrize("lost", ["mark_full", "AWAIT_ALL_PRODUCTS_BUT(&ring, 1)", "pass_turn"])
def test_a_broken_ring_is_caught(monkeypatch, lost):
    bench, line = on_warpgroups("emulated", monkeypatch, 0, lambda x: x.teams > 1), Code.line
    monkeypatch.setattr(Code, "line", lambda code, x: x.startswith(lost) or line(code, x))
    assert check(product(), bench.backend).verdict is Verdict.DISAGREE


@pytest.mark.full
def test_the_trial_wants_the_right_values():
    context = twinfer.backend("opencl", "emulated").device.context
    source = f"#define scratch (given + {trial.given().nbytes // 16})\n{trial.SOURCE}"
    for real, spelled in warpgroups.SWAPS.items():
        source = source.replace(real, spelled)
    given = np.pad(trial.given().ravel(), (0, warpgroups.GROUP_BYTES))
    assert probe.gives(context, source, trial.ITEMS, given, trial.expected())
    wrong = source.replace("step != 1", "true")
    assert not probe.gives(context, wrong, trial.ITEMS, given, trial.expected())


def test_the_second_build_changes_only_what_needs_it():
    plain = ".entry plain()\n.reqntid 32\n{\nret;\n}\n"
    hidden = (
        f".target sm_90, texmode_independent\n{plain}.entry ring()\n{{\n//sm_90a .b8 ring[8];\n}}"
    )
    ring = ".entry ring()\n.minnctapersm 1\n{\n.b8 ring[8];\n}"
    enabled = instructions.enabled(hidden.encode()).decode()
    assert enabled == f".target sm_90a, texmode_independent\n{plain}{ring}"
