"""The pieces that transformers and quantised models give."""

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.ops import Function, Reduction

MEAN = ops.Reduce(Reduction.MEAN, (1,))
LOWEST = float(np.finfo(np.float32).min)


def dynamic_quantize(piece, rng):
    x = piece.last
    low = piece.then(ops.Reduce(Reduction.MIN, (0, 1))).then(Function.MIN, 0).last
    piece.at(x).then(ops.Reduce(Reduction.MAX, (0, 1))).then(Function.MAX, 0)
    scale = piece.then(Function.SUB, low).then(Function.DIV, 255).last
    zero = piece.at(low).then(Function.NEG).then(Function.DIV, scale).then(Function.ROUND).last
    whole_zero = piece.cast(np.uint8).cast(np.int16).last
    piece.at(x).then(Function.DIV, scale).then(Function.ROUND).then(Function.ADD, zero)
    piece.then(Function.CLAMP, 0, 255).cast(np.uint8).cast(np.int16).then(Function.SUB, whole_zero)
    return scale


def quantized_dense(piece, rng):
    scale = dynamic_quantize(piece, rng)
    piece.then(ops.MatMul(), rng.integers(-127, 128, (384, 16))).cast(np.float32)
    piece.then(Function.MUL, scale).then(Function.ADD, rng.standard_normal(16))


def layer_norm(piece, rng):
    x = piece.last
    centred = piece.then(MEAN).then(Function.SUB, x, swap=True).last
    piece.then(Function.POW, 2).then(MEAN).then(Function.ADD, 1e-12).then(Function.SQRT)
    piece.then(Function.DIV, centred, swap=True)
    piece.then(Function.MUL, rng.standard_normal(384)).then(Function.ADD, rng.standard_normal(384))


def normalize(piece, rng):
    piece.then(ops.Normalize((1,), 1e-5))


def gelu(piece, rng):
    x = piece.then(ops.MatMul(), rng.standard_normal((384, 16)) / 8).last
    piece.then(Function.DIV, 2**0.5).then(Function.ERF).then(Function.ADD, 1)
    piece.then(Function.MUL, x).then(Function.MUL, 0.5)


def attention(penalty):
    def build(piece, rng):
        scores = (
            piece.then(ops.MatMul(), rng.standard_normal((384, 16))).then(Function.DIV, 20).last
        )
        piece.at(piece.input(np.arange(16) < 11)).then(Function.SUB, 1, swap=True)
        piece.then(Function.MUL, penalty).then(Function.ADD, scores).then(ops.Softmax(1))

    return build


def elu(piece, rng):
    x = piece.then(Function.MUL, 1.1).last
    negative = piece.then(Function.MIN, 0).then(Function.EXPM1).last
    piece.at(x).then(Function.LESS, 0).where(negative, x)


def softplus(piece, rng):
    x = piece.then(Function.MUL, 40).last
    small = piece.then(Function.EXP).then(Function.LOG1P).last
    piece.at(x).then(Function.LESS, 20).where(small, x)


def local_response(piece, rng):
    x = piece.then(ops.Reshape((32, 1, 384))).last
    piece.then(Function.MUL, x).then(ops.AveragePool(ops.Window((5,), pads=((2, 2),))))
    piece.then(Function.MUL, 0.1).then(Function.ADD, 1).then(Function.POW, 0.75)
    piece.then(Function.DIV, x, swap=True)


def cumulative_sum(piece, rng):
    piece.then(ops.CumSum(1))


def product(piece, rng):
    piece.then(ops.Reduce(Reduction.PRODUCT, (0,)))


PATTERNS = {
    **{f.__name__: f for f in (dynamic_quantize, quantized_dense, layer_norm, normalize, gelu)},
    **{f.__name__: f for f in (elu, softplus, local_response, cumulative_sum, product)},
    **{f"attention {penalty:.0e}": attention(penalty) for penalty in (LOWEST, -10_000)},
}


@pytest.mark.parametrize("name", PATTERNS)
def test_honest_devices_agree(chain, rng, device, name):
    piece = chain(rng.standard_normal((32, 384)))
    PATTERNS[name](piece, rng)
    assert piece.verdict(piece.result(device)) == "agree"


@pytest.mark.parametrize("name", PATTERNS)
def test_half_inputs_and_all_zeros_are_caught(chain, rng, name):
    piece = chain(rng.standard_normal((32, 384)))
    PATTERNS[name](piece, rng)
    assert piece.verdict(piece.result(x=piece.x.astype(np.float16))) == "disagree"
    assert piece.verdict(np.zeros_like(piece.result())) == "disagree"


def test_scores_under_the_lowest_mask_may_be_stored(chain, rng, device):
    piece = chain(rng.standard_normal((8, 16))).then(ops.MatMul(), rng.standard_normal((16, 4)))
    got = piece.then(Function.ADD, piece.input([0, 0, LOWEST, LOWEST])).result(device)
    assert piece.verdict(got) == "agree"
    assert piece.verdict(np.where(got == LOWEST, -np.inf, got)) == "disagree"


def test_a_variance_that_cancels_is_caught(chain, rng):
    piece = chain(rng.normal(1000, 1, (32, 16))).then(ops.Normalize((1,), 1e-5))
    mean = piece.x.mean(1, keepdims=True)
    variance = np.square(piece.x).mean(1, keepdims=True) - mean**2
    assert piece.verdict(piece.result()) == "agree"
    assert piece.verdict((piece.x - mean) / np.sqrt(variance)) == "disagree"


@pytest.mark.parametrize("flat", [False, True])
def test_a_truncated_interpolation_agrees(chain, rng, device, flat):
    piece = chain(np.full((40, 40), 100) if flat else rng.integers(0, 250, (40, 40)), np.uint8)
    x, t = piece.cast(np.float32).last, np.float32(np.arange(40) % 8 / 7)
    left = piece.then(Function.MUL, (1 - t)[:, None]).then(Function.MUL, 1 - t).last
    piece.at(x).then(ops.Transpose((1, 0))).then(Function.MUL, 1 - (1 - t)[:, None] * (1 - t))
    got = piece.then(Function.ADD, left).cast(np.uint8).result(device)
    assert piece.verdict(got) == "agree"
    assert piece.verdict(got + 1) == "disagree"
