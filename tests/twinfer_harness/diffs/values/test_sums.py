"""Sums of terms and of products: every honest order passes, and small faults do not."""

import math

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction
from twinfer.graph.types import DataLayout

RELU = (Function.CLAMP, 0, math.inf)
SAME = ops.Window((3, 3), pads=((1, 1), (1, 1)))
DEPTHS = (6, 27, 144, 1152, 4608)


def statistics(rng, channels):
    gamma, beta, mean = rng.standard_normal((3, channels))
    return gamma, beta, mean, rng.uniform(0.5, 2, channels)


def dense(chain, rng, fill, k):
    return chain(fill((4, k))).then(ops.MatMul(), rng.standard_normal((k, 24)) / k**0.5)


def conv(chain, rng, fill, k, kind=ops.Conv):
    window = SAME if k % 9 == 0 else ops.Window((2, 3))
    depth = k // math.prod(window.kernel)
    weights = rng.standard_normal((8, depth, *window.kernel)) / k**0.5
    return chain(fill((1, depth, 5, 5))).then(kind(window), weights, rng.standard_normal(8))


def transposed(chain, rng, fill, k):
    return conv(chain, rng, fill, k, ops.ConvTranspose)


def block(chain, rng, fill, k):
    piece = conv(chain, rng, fill, k).then(ops.BatchNorm(1, 1e-5), *statistics(rng, 8))
    return piece.then(Function.ADD, piece.input(fill(piece.result().shape))).then(*RELU)


def total(chain, rng, fill, k):
    return chain(fill((k, 32))).then(ops.Reduce(Reduction.SUM, (0,)))


def mean(chain, rng, fill, k):
    return chain(fill((32, 3, k // 3))).then(ops.Reduce(Reduction.MEAN, (1, 2)))


def pool(chain, rng, fill, k):
    window = ops.Window((3, k // 3), pads=((1, 1), (0, 0)))
    return chain(fill((1, 4, k // 3, 8))).then(ops.AveragePool(window, DataLayout.NHWC))


def softmax(chain, rng, fill, k):
    return chain(fill((8, k))).then(ops.Softmax(1))


FAMILIES = [dense, conv, transposed, block, total, mean, pool, softmax]
every_family = pytest.mark.parametrize("family", FAMILIES)


def rectified(rng):
    return lambda shape: np.maximum(rng.standard_normal(shape), 0)


@every_family
@pytest.mark.parametrize("k", DEPTHS)
def test_honest_orders_agree(chain, rng, device, family, k):
    for fill in (rng.standard_normal, rng.random):
        piece = family(chain, rng, fill, k)
        assert piece.verdict(piece.result(device)) == "agree"


@every_family
@pytest.mark.parametrize("k", [27, 4608])
@pytest.mark.parametrize("level", [0, 0.1])
def test_constant_inputs_raise_no_alarm(chain, rng, plain_device, family, k, level):
    piece = family(chain, rng, lambda shape: np.full(shape, level), k)
    assert piece.verdict(piece.result(plain_device)) == "agree"


@every_family
@pytest.mark.parametrize("k", DEPTHS)
def test_a_dropped_term_is_caught(chain, rng, plain_device, family, k):
    piece = family(chain, rng, rng.standard_normal, k)
    assert piece.verdict(piece.result(plain_device.dropping(k // 2))) == "disagree"


@pytest.mark.parametrize("family", [conv, transposed, block])
def test_a_dropped_tap_is_caught(chain, rng, plain_device, family):
    piece = family(chain, rng, rectified(rng), 4608)
    assert piece.verdict(piece.result(plain_device.dropping(slice(8, None, 9)))) == "disagree"


@every_family
@pytest.mark.parametrize("k", [6, 144, 1152])
def test_half_inputs_are_caught(chain, rng, family, k):
    piece = family(chain, rng, rng.standard_normal, k)
    assert piece.verdict(piece.result(x=piece.x.astype(np.float16))) == "disagree"


@pytest.mark.parametrize("family", [dense, conv, block])
def test_only_the_rms_test_catches_half_inputs_in_a_long_sum(chain, rng, family):
    piece = family(chain, rng, rectified(rng), 4608)
    judgement = piece.judge(piece.result(x=piece.x.astype(np.float16)))
    assert (judgement.verdict.value, judgement.failures) == ("disagree", 0)
    assert "RMS" in judgement.reason


@every_family
@pytest.mark.parametrize("wrong", [lambda y: y * 1.001, lambda y: np.nan, lambda y: np.inf])
def test_one_wrong_element_is_found(chain, rng, family, wrong):
    piece = family(chain, rng, rng.standard_normal, 144)
    got = piece.result()
    index = np.unravel_index(got.argmax(), got.shape)
    got[index] = wrong(got[index])
    judgement = piece.judge(got)
    assert (judgement.verdict.value, judgement.failures) == ("disagree", 1)
    assert judgement.worst.index == index


@every_family
def test_all_zeros_are_caught(chain, rng, family):
    piece = family(chain, rng, rng.standard_normal, 4608)
    assert piece.verdict(np.zeros_like(piece.result())) == "disagree"


def test_a_wrong_activation_is_caught(chain):
    def build(*activation):
        rng = np.random.default_rng(1)
        return conv(chain, rng, lambda shape: 4 * rng.standard_normal(shape), 144).then(*activation)

    for wrong in [(Function.CLAMP, 0, 6), (Function.PRELU, 0.001), (Function.COPY,)]:
        assert build(*RELU).verdict(build(*wrong).result()) == "disagree"


def test_a_correct_matmul_of_4096_terms_agrees(chain, rng, device):
    piece = chain(rng.standard_normal((8, 4096)))
    piece.then(ops.MatMul(), rng.standard_normal((4096, 32)))
    assert piece.verdict(piece.result(device)) == "agree"


def test_all_zeros_fail_against_a_wide_softmax(chain, rng):
    piece = chain(0.1 * rng.standard_normal((1, 200_000))).then(ops.Softmax(1))
    assert piece.result().max() < 1e-5
    assert piece.verdict(piece.result()) == "agree"
    assert piece.judge(np.zeros((1, 200_000))).failures == 200_000


def test_the_widest_common_dense_layer_is_conclusive(chain, rng):
    piece = dense(chain, rng, rng.standard_normal, 25_088)
    assert piece.verdict(piece.result()) == "agree"


def test_a_bound_as_wide_as_the_signal_is_inconclusive_unless_it_is_broken(chain, rng):
    piece = chain(rng.standard_normal((8, 2**17))).then(ops.Reduce(Reduction.SUM, (1,)))
    assert piece.verdict(piece.result()) == "inconclusive"
    assert "times the signal" in piece.judge(piece.result()).reason
    assert piece.verdict(piece.result() + 1e4) == "disagree"


@pytest.mark.parametrize(
    "terms",
    [
        lambda rng: np.full((32, 4096), 0.1),
        lambda rng: rng.normal(0.1, 1e-6, (32, 4096)),
        lambda rng: np.where(np.arange(4096) < 2500, rng.random((32, 4096)) / 8, 0.1),
        lambda rng: np.where(np.arange(4096) == 0, 1.0, rng.random((32, 4096)) * 5e-8),
    ],
    ids=["equal", "nearly equal", "a flat region", "absorbed"],
)
def test_terms_that_round_alike_raise_no_alarm(chain, rng, terms):
    piece = chain(terms(rng)).then(ops.Reduce(Reduction.SUM, (1,)))
    judgement = piece.judge(piece.result())
    assert judgement.worst_ratio * math.sqrt(4096) > 2
    assert judgement.verdict.value == "agree"


def test_terms_absorbed_by_a_bias_raise_no_alarm(chain, rng, device):
    piece = chain(rng.random((1, 512, 8))).then(
        ops.Conv(ops.Window((1,))), rng.random((8, 512, 1)) * 5e-8, rng.uniform(1, 2, 8)
    )
    assert piece.verdict(piece.result(device)) == "agree"


def test_repeats_in_some_sums_do_not_excuse_the_others(chain, rng):
    x = rng.standard_normal((64, 2048))
    x[:32] = 0.1
    piece = chain(x).then(ops.Reduce(Reduction.SUM, (1,)))
    judgement = piece.judge(piece.result(x=np.vstack([x[:32], x[32:].astype(np.float16)])))
    assert (judgement.verdict.value, judgement.failures) == ("disagree", 0)


def test_a_blur_of_a_flat_image_raises_no_alarm(chain, rng):
    """Every pixel of the first layer has the same error, and the second adds them up."""
    for _ in range(5):
        piece = chain(np.full((1, 16384, 9, 9), 0.7))
        piece.then(ops.Conv(ops.Window((1, 1))), rng.random((1, 16384, 1, 1)))
        piece.then(ops.Conv(ops.Window((9, 9))), rng.random((32, 1, 9, 9)))
        assert piece.verdict(piece.result()) == "agree"


def test_the_retest_still_catches_half_inputs_in_a_chain(chain, rng):
    piece = dense(chain, rng, rectified(rng), 2304).then(*RELU)
    piece.then(ops.MatMul(), rng.standard_normal((24, 24)))
    judgement = piece.judge(piece.result(x=piece.x.astype(np.float16)))
    assert (judgement.verdict.value, judgement.failures) == ("disagree", 0)


def test_weights_and_bias_may_be_computed_in_the_piece(chain, rng, device):
    piece = chain(rng.standard_normal((1, 4, 6, 6)))
    weights, bias = (
        piece.builder.add(ops.Elementwise(Function.EXP), piece.input(rng.standard_normal(shape)))
        for shape in [(8, 4, 3, 3), 8]
    )
    piece.then(ops.Conv(SAME), weights, bias)
    assert piece.verdict(piece.result(device)) == "agree"
    assert piece.verdict(piece.result(device, piece.x.astype(np.float16))) == "disagree"


def test_a_result_that_cancels_to_nothing_is_inconclusive(chain):
    judgement = chain([0.5, -0.5]).then(ops.Reduce(Reduction.SUM, (0,))).judge([0])
    assert judgement.verdict.value == "inconclusive"
    assert "all zero" in judgement.reason


def test_batch_norm_that_cancels_a_large_mean_raises_no_alarm(chain, rng, device):
    gamma, beta, _, variance = statistics(rng, 8)
    bias = rng.uniform(900, 1100, 8)
    piece = chain(rng.standard_normal((1, 2, 6, 6)))
    piece.then(ops.Conv(SAME), rng.standard_normal((8, 2, 3, 3)), bias)
    piece.then(ops.BatchNorm(1, 1e-5), gamma, beta, bias + 0.3, variance)
    assert piece.verdict(piece.result(device)) == "agree"


def test_a_chain_of_constants_may_be_folded_across_a_reshape(chain, rng):
    x, weights = rng.standard_normal((16, 6), np.float32), rng.standard_normal((6, 4), np.float32)
    a, b, c = np.float32([-300.3, 1.7, 176.6])
    piece = chain(x).then(ops.MatMul(), weights).then(Function.ADD, a).then(ops.Reshape((64,)))
    piece.then(Function.DIV, b).then(Function.SUB, -c, swap=True)
    folded = (-c - a / b) + x @ (-weights / b)
    assert piece.verdict(folded.ravel()) == "agree"


def test_a_pad_may_be_folded_into_the_convolution(chain, rng, device):
    x, weights = rng.standard_normal((1, 3, 6, 6)), rng.standard_normal((4, 3, 3, 3))
    piece = chain(x).then(ops.Pad(((0, 0), (0, 0), *SAME.pads)))
    piece.then(ops.Conv(ops.Window((3, 3))), weights)
    assert piece.verdict(chain(x).then(ops.Conv(SAME), weights).result(device)) == "agree"


def test_a_chain_of_convolutions_stays_sharp(chain, rng, device):
    piece = conv(chain, rng, rng.standard_normal, 27).then(*RELU)
    piece.then(ops.Conv(SAME, groups=8), rng.standard_normal((8, 1, 3, 3))).then(*RELU)
    piece.then(ops.Conv(ops.Window((1, 1))), rng.standard_normal((8, 8, 1, 1)))
    assert piece.verdict(piece.result(device)) == "agree"
    assert piece.verdict(piece.result(device, piece.x.astype(np.float16))) == "disagree"


@pytest.mark.full
@every_family
@pytest.mark.parametrize("k", [6, 9, 18, 36, 72, 288, 576, 2304])
def test_many_seeds_and_inputs_raise_no_alarm(chain, rng, device, family, k):
    fills = [
        rectified(rng),
        lambda shape: np.full(shape, rng.standard_normal()),
        lambda shape: rng.integers(0, 256, shape) / 255,
        lambda shape: np.where(rng.random(shape) < 0.4, rng.random(), rng.random(shape)),
    ]
    for fill in fills * 2:
        piece = family(chain, rng, fill, k)
        assert piece.verdict(piece.result(device)) == "agree"


def test_a_sum_of_whole_numbers_is_exact_while_float32_holds_it(chain):
    def verdict(terms, got):
        return chain([terms]).then(ops.Reduce(Reduction.SUM, (1,))).verdict([[got]])

    assert verdict([3, -1, -2], 0) == "agree"
    assert verdict([3, 4, 5], np.nextafter(np.float32(12), 13)) == "disagree"
    assert verdict([2**24, 1, 1], 2**24) == "agree"
