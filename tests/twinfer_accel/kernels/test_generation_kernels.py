"""A GPU's kernels for one token: products of a few rows, and attention of a single query."""

import numpy as np
import pytest

import twinfer
from support.checking import Sketch, assert_agrees
from support.gpu_bench import Bench
from twinfer import ops
from twinfer.compiler.options import options_for
from twinfer_accel.devices.program import Program
from twinfer_accel.kernels.gpu.attention.one_query import OneQuery, Share
from twinfer_accel.kernels.gpu.few_rows import weights
from twinfer_harness.diffs.check import check
from twinfer_harness.inputs.language import decoders
from twinfer_harness.inputs.lengths import padded_case
from twinfer_harness.verdict import Verdict

SIZES = decoders.Sizes(vocabulary=70, heads=4, groups=2, channels=16, hidden=96)


def bench_of(device, monkeypatch, seed, wanted=lambda schedule: True):
    """Odd seeds have NVIDIA's instructions."""
    bench = Bench(twinfer.backend("opencl", device), monkeypatch)
    return (bench.with_ptx() if seed % 2 else bench.portable()).picking(seed, wanted)


def packed(s, depth, columns, bits, block, zeros=None):
    random = np.random.default_rng(bits)
    shape = depth // block, columns
    operands = [
        random.integers(0, 256, (depth * bits // 8, columns), np.uint8),
        random.standard_normal(shape, np.float32),
    ]
    if zeros:
        operands.append((random.random(shape) * 2**bits).astype(zeros))
    return s.add(ops.Dequantize(bits, block, depth), *map(s.constant, operands))


def products():
    """Rows too long for local memory, siblings that end within a vector, and each kind of code."""
    s = Sketch()
    x, long, short = s.x(3, 132), s.x(2, 1, 4100, dtype="float16"), s.x(1, 192)
    codes = (4, 32), (4, 64, np.uint8), (8, 16, np.float32), (2, 16)
    return s.done(
        *(s.add(ops.MatMul(), x, s.w(132, columns)) for columns in (37, 6)),
        s.add(ops.MatMul(), long, s.w(4100, 10, dtype="float16")),
        *(s.add(ops.MatMul(), short, packed(s, 192, 22, *kind)) for kind in codes),
    )


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4))
def test_products_of_a_few_rows(gpu_device, monkeypatch, seed):
    bench = bench_of(gpu_device, monkeypatch, seed)
    assert_agrees(products(), bench.backend)
    assert bench.kinds() == {"few_rows"}


def test_a_code_from_the_wrong_place_is_caught(gpu_device, monkeypatch):
    s, terms = Sketch(), weights.Codes.terms
    network = s.done(s.add(ops.MatMul(), s.x(1, 64), packed(s, 64, 8, 4, 32)))
    backend = twinfer.backend("opencl", gpu_device)
    assert_agrees(network, backend)
    monkeypatch.setattr(weights.Codes, "terms", lambda *x: reversed(list(terms(*x))))
    assert check(network, backend).verdict is Verdict.DISAGREE


def token(spelling, four_bit, held=70):
    """The network that serves every length, and its inputs."""
    inputs = decoders.tokens(held, 1, sizes=SIZES) | decoders.cache(held, sizes=SIZES)
    return padded_case(decoders.decoder(spelling, four_bit, SIZES), inputs)


@pytest.mark.full
@pytest.mark.parametrize(
    ("spelling", "four_bit", "precision", "seed"),
    [
        ("pytorch", False, "float16", 1),
        ("pytorch", True, "float32", 5),
        ("onnxruntime", True, "float16", 3),
    ],
)
def test_a_token_of_a_decoder(gpu_device, monkeypatch, spelling, four_bit, precision, seed):
    bench, (network, inputs) = bench_of(gpu_device, monkeypatch, seed), token(spelling, four_bit)
    options = options_for([bench.backend], precision)
    assert_agrees(network, bench.backend, inputs, options=options)
    # The norms, the gate and the softmax have no steps of their own.
    kinds = [key.split()[0] for key in dict.fromkeys(bench.keys) if "int64" not in key]
    assert sorted(kinds) == [*["few_rows"] * 5, "one_query"]


def attention(keys, depth=8, columns=20):
    s = Sketch()
    q, k = s.input("q", (6, 1, depth), "float32"), s.input("k", (6, keys, depth), "float32")
    scores = s.add(ops.MatMul(), q, s.add(ops.Transpose((0, 2, 1)), k))
    weights = s.add(ops.Softmax(2), s.f("add", scores, s.input("mask", (6, 1, keys), "float32")))
    return s.done(s.add(ops.MatMul(), weights, s.input("v", (6, keys, columns), "float32")))


def hard_inputs(network):
    """Heads with no key, one key, a NaN, an infinite value, and scores far apart."""
    random = np.random.default_rng(0)
    inputs = {x: random.standard_normal(network.types[x].shape, np.float32) for x in network.inputs}
    mask = inputs["mask"]
    mask[0], mask[1, 0, :-1], mask[2, 0, 40] = -np.inf, -np.inf, np.nan
    inputs["v"][3, 50, 2] = np.inf
    mask[4] *= 20
    return inputs


@pytest.mark.full
@pytest.mark.parametrize("splits", [1, 2, 16])
def test_attention_of_one_query(gpu_device, monkeypatch, splits):
    bench = bench_of(gpu_device, monkeypatch, 1, lambda share: share.splits == splits)
    network = attention(keys=531)
    assert_agrees(network, bench.backend, hard_inputs(network))
    assert {type(x) for x in bench.chosen} == {Share}
    assert {x.splits for x in bench.chosen} == {splits}


@pytest.mark.full
def test_a_share_of_the_keys_that_is_lost_is_caught(gpu_device, monkeypatch):
    bench, live = bench_of(gpu_device, monkeypatch, 1, lambda x: x.splits == 4), OneQuery._live_keys

    def without_the_last(self):
        return self._code.let(np.dtype("int32"), 1, f"{self._split} == 3 ? 0 : {live(self)}")

    monkeypatch.setattr(OneQuery, "_live_keys", without_the_last)
    assert check(attention(keys=100), bench.backend).verdict is Verdict.DISAGREE


@pytest.mark.full
@pytest.mark.parametrize("network", [products, lambda: attention(70)])
def test_a_kernel_is_written_again_for_a_small_group(network, gpu_device, monkeypatch):
    monkeypatch.setattr(Program, "largest_group", lambda program, name: 24)
    assert_agrees(network(), gpu_device)


@pytest.mark.full
@pytest.mark.parametrize(("columns", "splits"), [(256, 1), (132, 2)])
def test_a_head_that_is_wider_than_a_group_stays_fused(gpu_device, monkeypatch, columns, splits):
    """Rusticl's groups have 32 items, which only a build tells."""
    monkeypatch.setattr(Program, "largest_group", lambda program, name: 32)
    bench = bench_of(gpu_device, monkeypatch, splits - 1, lambda share: share.splits == splits)
    network = attention(70, columns, columns)
    assert_agrees(network, bench.backend, hard_inputs(network))
    assert bench.chosen[-1] == Share(32, splits)


@pytest.mark.full
def test_a_step_that_fits_no_smaller_group_is_refused_by_name(gpu_device, monkeypatch):
    monkeypatch.setattr(Program, "largest_group", lambda program, name: 2)
    with pytest.raises(twinfer.DeviceError, match=r"attention .* work-groups of 2"):
        twinfer.load(attention(70), device=gpu_device)
