"""Integer kernels give the reference's bits, whichever instructions a CPU has."""

import itertools

import numpy as np
import pytest

import twinfer
from support.checking import Sketch
from support.other_cpus import imitate
from twinfer import DataLayout, ops
from twinfer_accel.kernels.cpu import integer_winograd, small_pairs, winograd, x86
from twinfer_harness.inputs.generated import generate_inputs

LOWEST, HIGHEST = -(2**31), 2**31 - 1
CPUS = {
    "avx512_vnni": {"lanes": 16, "registers": 32, "features": frozenset({"avx2", "avx512_vnni"})},
    "avx_vnni": {"lanes": 8, "registers": 16, "features": frozenset({"avx2", "avx_vnni"})},
    "avx512": {"lanes": 16, "registers": 32, "features": frozenset({"avx2"})},
    "avx2": {"lanes": 8, "registers": 16, "features": frozenset({"avx2"})},
    "arm_dot": {"lanes": 4, "registers": 32, "features": frozenset({"asimddp"})},
    "no_avx2": {"lanes": 4, "registers": 16, "features": frozenset()},
}


@pytest.fixture(
    params=["this", "avx512_vnni", *(pytest.param(x, marks=pytest.mark.full) for x in [*CPUS][1:])]
)
def cpu(request, monkeypatch):
    """Another CPU's schedules run here with its instructions spelled in plain C."""
    if request.param in CPUS:
        imitate(monkeypatch, **CPUS[request.param])
    return "cpu"


def assert_exact(network, device, inputs=None):
    inputs = inputs or generate_inputs(network, 0)
    expected = twinfer.load(network, "reference").run(inputs)
    for name, got in twinfer.load(network, device=device).run(inputs).items():
        np.testing.assert_array_equal(got, expected[name], err_msg=name)


def weights(s, dtype, *shape):
    """Over the whole type, where an instruction that saturates would show."""
    if dtype == "centred":
        return s.constant(s.random.integers(0, 256, shape, "int16") - 151)
    limits = np.iinfo(dtype)
    return s.constant(s.random.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def conv(s, x, dtype, outputs, kernel, groups=1, layout=DataLayout.NHWC, **window):
    depth = layout.unpack(s.types[x].shape)[1] // groups
    op = ops.Conv(ops.Window(kernel, **window), groups, layout, zero_point=77)
    return s.add(op, x, weights(s, dtype, outputs, depth, *kernel), weights(s, "int32", outputs))


def test_convolutions(cpu):
    s, pads = Sketch(), ((1, 2), (2, 1))
    image, signed = s.x(2, 9, 11, 3, dtype="uint8"), s.x(1, 7, 13, 34, dtype="int8")
    results = (
        conv(s, image, "centred", 21, (3, 3), strides=(2, 2), pads=pads),
        conv(s, signed, "int8", 67, (1, 1)),
        conv(s, signed, "centred", 10, (2, 3), groups=2, dilations=(2, 2), pads=pads),
        conv(s, signed, "int16", 34, (3, 3), groups=34, pads=pads),
        conv(s, image, "centred", 24, (1, 2), groups=3, pads=pads),
    )
    assert_exact(s.done(*results), cpu)


def test_products(cpu):
    s = Sketch()
    row, stack = s.x(1, 131, dtype="uint8"), s.x(2, 11, 7, dtype="int16")
    results = (
        s.add(ops.MatMul(255), row, weights(s, "int8", 131, 40)),
        s.add(ops.MatMul(-300), stack, weights(s, "int16", 2, 7, 16)),
    )
    assert_exact(s.done(*results), cpu)


@pytest.mark.full
@pytest.mark.parametrize("x_type", ["int8", "uint8", "int16", "uint16"])
def test_every_mix_of_types(x_type, cpu):
    s = Sketch()
    x, types = s.x(1, 5, 6, 17, dtype=x_type), ("int8", "uint8", "centred", "int16", "uint16")
    mixes = itertools.product(types, (1, 17))
    pads = ((1, 1), (1, 1))
    assert_exact(s.done(*(conv(s, x, w, 17, (3, 3), n, pads=pads) for w, n in mixes)), cpu)


@pytest.mark.full
def test_sizes_around_every_block(cpu):
    s = Sketch()
    sizes = [(1, 1, 1), (5, 2, 7), (7, 3, 9), (97, 5, 15), (13, 1031, 65), (1201, 33, 47)]
    products = (
        s.add(ops.MatMul(-128), s.x(rows, depth, dtype="int8"), weights(s, "int8", depth, columns))
        for rows, depth, columns in sizes
    )
    planes = s.x(2, 3, 10, 9, dtype="int8")
    others = (
        conv(s, planes, "int8", 8, (3, 3), layout=DataLayout.NCHW, pads=((4, 4), (0, 3))),
        conv(s, s.x(1, 49, 10, 1, dtype="int8"), "int8", 16, (10, 4), pads=((4, 5), (1, 1))),
        conv(s, s.x(1, 23, 8, dtype="uint8"), "int8", 8, (5,), 8, strides=(2,), pads=((2, 2),)),
        conv(s, s.x(2, 5, 131, 19, dtype="uint8"), "int8", 19, (2, 5), 19, dilations=(3, 2)),
        conv(s, s.x(1, 3, 4, 5, 9, dtype="int8"), "int8", 9, (3, 3, 1), 9, pads=((1, 1),) * 3),
        conv(s, s.x(1, 4, 5, 6, 5, dtype="uint8"), "int8", 9, (2, 2, 2), pads=((1, 0),) * 3),
    )
    assert_exact(s.done(*products, *others), cpu)


def bell_shaped(s, deviation, *shape):
    """As trained weights are, with a few that a byte cannot hold."""
    values = s.random.normal(0, deviation, shape)
    values.flat[s.random.integers(values.size, size=6)] = [255, -255, 255, 128, -129, -128]
    values.flat[:2] = 255
    return values.clip(-255, 255).astype(np.int16)


@pytest.mark.parametrize("deviation", [1, 25, 32])
def test_split_weights_add_up_and_cannot_saturate(deviation):
    given = bell_shaped(Sketch(), deviation, 3, 40, 16, 4)
    split = small_pairs.split(given)
    total = split.words.astype(np.int16)
    for panel, (first, stop) in enumerate(itertools.pairwise(split.firsts)):
        np.add.at(total[panel], split.places[first:stop], split.excess[first:stop])
    np.testing.assert_array_equal(total, given)
    pairs = np.concatenate([split.words.reshape(-1, 2), split.excess.reshape(-1, 2)]).astype(int)
    assert 255 * pairs.clip(0).sum(1).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(1).min() >= -(2**15)


def test_weights_with_many_large_pairs_are_not_split():
    assert small_pairs.split(np.full((1, 30, 16, 4), 65, np.int16)) is None


def spied(monkeypatch, module, name):
    """The results of its calls."""
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *x: results.append(function(*x)) or results[-1])
    return results


def is_plain_avx2(cpu):
    target = twinfer.backend("opencl", cpu).device.target
    return x86.is_available(target) and not x86.has_vnni(target)


@pytest.mark.full
def test_large_pairs_of_weights_on_the_largest_inputs(cpu, monkeypatch):
    s, splits = Sketch(), spied(monkeypatch, small_pairs, "split")
    inputs = {"a": np.full((2, 23, 203), 255, np.uint8), "b": np.full((1, 330), 127, np.int8)}
    inputs["a"][:, 5:] = s.random.choice(np.uint8([0, 200, 255]), (2, 18, 203))
    a, b = (s.input(name, x.shape, x.dtype) for name, x in inputs.items())
    results = (
        s.add(ops.MatMul(3), a, s.constant(bell_shaped(s, 27, 2, 203, 45))),
        s.add(ops.MatMul(-128), b, s.constant(bell_shaped(s, 20, 330, 70))),
    )
    assert_exact(s.done(*results), cpu, inputs)
    assert any(split and split.firsts[-1] for split in splits) == is_plain_avx2(cpu)


@pytest.mark.full
@pytest.mark.parametrize(("depth", "largest", "size"), [(112, 127, 4), (128, 127, 2), (48, 700, 2)])
def test_winograd_is_exact_at_the_edges_of_its_ranges(depth, largest, size, cpu, monkeypatch):
    s, plans = Sketch(), spied(monkeypatch, integer_winograd, "schedule")
    fastest = winograd.fastest.__wrapped__
    monkeypatch.setattr(winograd, "WORTHWHILE", np.inf)
    monkeypatch.setattr(winograd, "fastest", lambda *x: fastest(*x[:3], x[3][-1:]))
    x = s.random.choice(np.int8([-128, 127]), (1, 23, 26, depth))
    x[0, :6] = -128
    filters = s.random.choice(np.int16([-largest, largest]), (36, depth, 3, 3))
    filters[:2] = np.int16([largest, -largest])[:, None, None, None]
    op = ops.Conv(ops.Window((3, 3), pads=((1, 1), (2, 0))), 1, DataLayout.NHWC, zero_point=127)
    y = s.add(op, s.input("x", x.shape, x.dtype), s.constant(filters), weights(s, "int32", 36))
    assert_exact(s.done(y), cpu, {"x": x})
    assert {plan and plan.size for plan in plans} == {size if is_plain_avx2(cpu) else None}


@pytest.mark.full
@pytest.mark.parametrize("gain", [0.37, 3e5, 1e30, np.nan])
def test_scaled_integers_saturate(gain):
    s = Sketch()
    x = np.int16([*range(-700, 700, 7), -32768, 32767, 0])
    floats = s.add(ops.Cast(np.dtype("f4")), s.input("x", x.shape, x.dtype))
    whole = s.f("round", s.f("mul", floats, s.constant(np.float32(gain))))
    casts = (s.add(ops.Cast(np.dtype(name)), whole) for name in ("i1", "u1", "i2", "u2"))
    assert_exact(s.done(*casts), "cpu", {"x": x})


def assert_rescale_is_exact(device):
    """Each range of constants has its own code."""
    s = Sketch()
    near = [n + (1 << bits) for bits in range(31) for n in (-1, 0, 1)]
    values = np.array([*near, *(-n for n in near), *range(-40, 40), LOWEST, HIGHEST], np.int32)
    positive = [2**30, 0, 1518500250, 1, 3 << 29]
    mixed = [*positive, HIGHEST, -(2**30), -HIGHEST]
    ranges = [
        (mixed, range(-31, 0)),
        (mixed, range(-2, 1)),
        ([*mixed, LOWEST], [0]),
        (mixed, range(-33, 33)),
        ([*positive, HIGHEST - 4], [-3]),
        ([*positive, HIGHEST], [-3]),
        ([2**30 - 1, 1], [-31]),
    ]
    x, results = s.input("x", (len(values), 1, 1), "int32"), []
    for rounding, (multipliers, shifts) in itertools.product(ops.Rounding, ranges):
        constants = np.resize(multipliers, 21), np.array(shifts)[:, None]
        operands = (s.constant(array.astype(np.int32)) for array in constants)
        results.append(s.add(ops.Rescale(rounding), x, *operands))
    assert_exact(s.done(*results), device, {"x": values[:, None, None]})


def test_rescale_at_ties_and_extremes(device):
    assert_rescale_is_exact(device)


@pytest.mark.full
def test_rescale_in_vectors_of_every_width(cpu):
    assert_rescale_is_exact(cpu)


def test_the_first_best_element_of_a_row_wins():
    s = Sketch()
    floats = np.float32([-np.inf, -2, -1e-45, -0.0, 0, 1e-45, 3, np.inf, np.nan, -np.nan])
    windows = np.lib.stride_tricks.sliding_window_view(floats, 2)
    inputs = {
        "floats": np.array([s.random.choice(pair, 21) for pair in windows for _ in range(9)]),
        "bytes": s.random.integers(120, 136, (50, 21), "uint8"),
        "ints": s.random.choice(np.int32([LOWEST, LOWEST, HIGHEST]), (50, 5)),
    }
    sources = [s.input(name, x.shape, x.dtype) for name, x in inputs.items()]
    best = (s.add(ops.TopIndices(1, 1, largest), x) for x in sources for largest in (True, False))
    assert_exact(s.done(*best), "cpu", inputs)


def test_floats_round_to_even_and_saturate():
    s = Sketch()
    ends = [0, 0.49999997, 127.5, 255.5, 32767.5, 65535.5, 2**23 - 0.5, 2**23 + 1, 3e9, np.inf]
    sizes = np.float32([*ends, np.nan, *np.arange(0.25, 4, 0.25)])
    values = np.concatenate([sizes, -sizes])
    whole = s.f("round", s.input("x", values.shape))
    casts = (s.add(ops.Cast(np.dtype(name)), whole) for name in ("i1", "u1", "i2", "u2"))
    signs = s.f("div", s.constant(np.float32(1)), whole)
    assert_exact(s.done(whole, signs, *casts), "cpu", {"x": values})
