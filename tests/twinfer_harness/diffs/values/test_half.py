"""Half storage and half weights in a float32 model, and models in float16."""

import math

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Function, Reduction
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.results.judgement import HALF_STORAGE, HALF_WEIGHTS
from twinfer_harness.verdict import Verdict

AGREE, DISAGREE, INCONCLUSIVE = Verdict
F16, F32 = np.float16, np.float32
CONV = ops.Conv(ops.Window((3, 3), pads=((1, 1), (1, 1))))
RELU = (Function.CLAMP, 0, math.inf)


def halved(x):
    return np.asarray(x).astype(F16).astype(F32)


def truncated(x):
    near = x.astype(F16)
    return np.where(np.abs(near) > np.abs(x), np.nextafter(near, F16(0)), near)


def blocks(chain, rng, k):
    """Convolution, batch norm, scale and ReLU; the name before the ReLU; the backend's version."""
    x = halved(rng.standard_normal((1, k // 9, 5, 5)))
    weights = F32(rng.standard_normal((8, k // 9, 3, 3)) / k**0.5)
    bias, gamma, beta, mean = F32(rng.standard_normal((4, 8)))
    variance = F32(rng.uniform(0.5, 2, 8))
    model = chain(x).then(CONV, weights, bias)
    name = (
        model.then(ops.BatchNorm(1, 1e-5), gamma, beta, mean, variance).then(Function.DIV, 3).last
    )
    scale = gamma / np.sqrt(variance.astype(float) + 1e-5) / 3
    folded = chain(x).then(
        CONV, halved(F32((weights.T * scale).T)), (bias - mean) * scale + beta / 3
    )
    return model.then(*RELU), name, folded.then(*RELU)


@pytest.mark.parametrize("k", [9, 144, 4608])
def test_folded_half_weights_agree(chain, rng, device, k):
    model, name, folded = blocks(chain, rng, k)
    judgement = model.judge_half(folded.result(device), [name])
    assert (judgement.verdict, judgement.arithmetic) == (AGREE, (HALF_STORAGE, HALF_WEIGHTS))


@pytest.mark.parametrize("k", [144, 4608])
def test_faults_in_a_half_convolution_are_caught(chain, rng, plain_device, k):
    model, name, folded = blocks(chain, rng, k)
    for lost in (slice(None), slice(8, None, 9), k // 2):
        got = folded.result(plain_device.dropping(lost))
        assert model.judge_half(got, [name]).verdict is DISAGREE
    assert model.judge_half(0 * got, [name]).verdict is DISAGREE


def test_half_weights_must_be_declared_and_declared_truly(chain, rng):
    model, name, folded = blocks(chain, rng, 144)
    assert model.judge_half(folded.result()).verdict is DISAGREE
    assert model.judge_half(model.result(), [name]).verdict is DISAGREE
    assert model.judge_half(model.result()).arithmetic == (HALF_STORAGE,)
    assert model.judge(model.result()).arithmetic == ()
    for wrong in ("x", "nothing", model.last):
        assert model.judge_half(folded.result(), [wrong]).verdict is INCONCLUSIVE


@pytest.mark.parametrize(("weight", "accepted"), [(2049 / 3, {2048, 2050}), (2049.01 / 3, {2050})])
def test_a_folded_weight_may_go_either_way_only_at_a_tie(chain, weight, accepted):
    piece = (
        chain([[1]]).then(ops.MatMul(), [[weight]]).then(ops.Reshape((1,))).then(Function.MUL, 3)
    )
    verdicts = {w: piece.judge_half([w], [piece.last]).verdict for w in (2046, 2048, 2050, 2054)}
    assert {w for w, verdict in verdicts.items() if verdict is AGREE} == accepted


def test_a_store_must_round_to_nearest(chain, rng):
    piece = chain(rng.standard_normal(1000)).then(Function.TANH)
    assert piece.judge_half(piece.result()).verdict is AGREE
    assert piece.judge_half(truncated(piece.result())).verdict is DISAGREE


def test_fused_intermediates_are_not_rounded(chain, rng):
    piece = chain(rng.standard_normal(1000)).then(Function.EXP).then(Function.SIN)
    assert piece.judge_half(np.sin(halved(np.exp(piece.x)))).verdict is DISAGREE


@pytest.mark.parametrize("step", [(Function.MUL, 300), (Function.MUL, 300.1), (Function.POW, 2)])
@pytest.mark.parametrize("stored", [math.inf, 65504])
def test_an_overflow_of_half_is_a_finding(chain, step, stored):
    piece = chain([300, 1]).then(*step)
    judgement = piece.judge_half([stored, piece.result()[1]])
    assert (judgement.verdict, judgement.failures) == (DISAGREE, 1)
    assert "overflows half precision" in judgement.reason


def test_an_infinity_of_the_model_is_no_overflow_of_half(chain):
    piece = chain([100, math.inf, 11.09]).then(Function.EXP)
    assert piece.judge_half(piece.result()).verdict is AGREE


def test_values_below_half_are_stored_as_zero_and_subnormals_are_kept(chain, rng):
    piece = chain(rng.uniform(-30, -20, 100)).then(Function.EXP)
    assert piece.judge_half(np.zeros(100)).verdict is AGREE
    assert piece.judge_half(np.full(100, 2.0**-24)).verdict is DISAGREE
    piece = chain(rng.uniform(-16, -12, 100)).then(Function.EXP)
    assert piece.judge_half(piece.result()).verdict is AGREE
    assert piece.judge_half(np.zeros(100)).failures == 100


def test_a_half_copy_is_the_correct_rounding_and_either_copy_may_be_read(chain, rng):
    piece = chain(rng.standard_normal(500))
    piece.then(Function.SUB, piece.input(rng.standard_normal(500), "z"))
    x, z = piece.inputs.values()

    def verdicts(copy, y):
        judge = ValueJudge(piece.network, piece.inputs)
        found = judge.step([(Derivation("x"), copy), (Derivation("z"), F16(z))])
        return [j.verdict for j in found + judge.step([(Derivation(piece.last), F16(y))])]

    for y in (x - z, halved(x) - z, x - halved(z), halved(x) - halved(z)):
        assert verdicts(F16(x), y) == [AGREE] * 3
    assert verdicts(truncated(x), F32(truncated(x)) - halved(z)) == [DISAGREE, AGREE, AGREE]
    assert verdicts(F16(x), F32(truncated(x)) - z) == [AGREE, AGREE, DISAGREE]


@pytest.mark.parametrize("widen", [np.copy, halved])
def test_one_step_may_store_both_widths(chain, rng, widen):
    piece = chain(rng.standard_normal(100)).then(Function.TANH)
    y, network = piece.result(), piece.network
    judge = ValueJudge(network, piece.inputs)
    found = judge.step([(Derivation(piece.last), copy) for copy in (F16(y), widen(y))])
    found.append(judge.returned(next(iter(network.outputs)), widen(y)))
    assert [j.verdict for j in found] == [AGREE] * 3
    assert judge.returned(next(iter(network.outputs)), F16(y)).verdict is DISAGREE


@pytest.mark.parametrize("k", [9, 4608])
def test_a_float16_model_is_judged(chain, rng, device, k):
    piece = chain(rng.standard_normal((1, k // 9, 5, 5)), F16)
    piece.then(CONV, rng.standard_normal((8, k // 9, 3, 3)) / k**0.5, rng.standard_normal(8))
    piece.then(Function.MUL, 1.7).then(Function.ADD, 0.3).then(*RELU)
    assert piece.verdict(piece.result(device)) == "agree"
    assert piece.verdict(piece.result(device.dropping(k // 2))) == "disagree"
    assert piece.verdict(0 * piece.result()) == "disagree"


@pytest.mark.parametrize(
    "step",
    [(Function.ERF,), (ops.Softmax(1),), (ops.Normalize((1,), 1e-5),), (ops.CumSum(1),)],
)
def test_a_float16_operator_rounds_once(chain, rng, device, step):
    piece = chain(rng.standard_normal((16, 64)), F16).then(*step)
    got = piece.result(device)
    assert piece.verdict(got) == "agree"
    assert piece.verdict(np.nextafter(got, F16(0))) == "disagree"


def test_a_float16_mean_accumulates_in_float32(chain):
    piece = chain(np.full(100, 1000), F16).then(ops.Reduce(Reduction.MEAN, (0,)))
    assert (piece.verdict([1000]), piece.verdict([math.inf])) == ("agree", "disagree")
    piece = chain(np.full(100, 1000), F16).then(ops.Reduce(Reduction.SUM, (0,)))
    assert (piece.verdict([65504]), piece.verdict([math.inf])) == ("disagree", "inconclusive")


def test_a_float16_underflow_that_is_magnified_is_inconclusive(chain):
    piece = chain([1e-4], F16).then(Function.MUL, 1e-4).then(Function.MUL, 6e4)
    assert piece.verdict([0]) == "inconclusive"


def test_a_half_store_may_stand_for_an_equal_rearrangement(chain, rng):
    piece = chain(rng.standard_normal((10, 50))).then(Function.EXP)
    source, swap = piece.last, ops.Transpose((1, 0))
    first, stored = piece.then(swap).last, F16(piece.result())
    piece.at(source).then(swap).then(Function.SIN)
    for read, verdict in ((stored, AGREE), (truncated(np.exp(piece.x).T), DISAGREE)):
        judge = ValueJudge(piece.network, piece.inputs)
        judge.step([(Derivation(first), stored)])
        assert judge.step([(Derivation(piece.last), F16(np.sin(F32(read))))])[0].verdict is verdict


@pytest.mark.parametrize("declared", ["half weights", "Winograd"])
@pytest.mark.parametrize("is_copy", [True, False])
def test_declared_arithmetic_holds_for_an_equal_rearrangement(rng, declared, is_copy):
    """The output is a sibling of the stored tensor, so no step declares anything for it."""
    x, w = (np.float32(rng.standard_normal(shape)) for shape in [(1, 1, 4, 4), (2, 1, 3, 3)])
    builder = NetworkBuilder()
    conv = ops.Conv(ops.Window((3, 3)))
    builder.add(conv, builder.input("x", x.shape), builder.constant(w), name="y")
    for name in "stored", "sibling":
        builder.output(builder.add(ops.Transpose((0, 2, 3, 1)), "y", name=name))
    judge = ValueJudge(builder.build(), {"x": x})
    if declared == "Winograd":
        got = evaluate(conv, [x, w])[0].transpose(0, 2, 3, 1).copy()
        got.flat[0] += 2**-24 * 14 * evaluate(conv, [abs(x), abs(w)])[0].flat[0]
        arithmetic = {"winograd": {"y": 2}}
    else:
        got = evaluate(conv, [x, np.float32(np.float16(w))])[0].transpose(0, 2, 3, 1)
        arithmetic = {"half_weights": ["y"]}
    assert judge.returned("sibling", got).verdict is Verdict.DISAGREE
    assert judge.step([(Derivation("stored"), got)], **arithmetic)[0].verdict is Verdict.AGREE
    returned = got if is_copy else got * np.float32(1.001)
    assert (judge.returned("sibling", returned).verdict is Verdict.AGREE) == is_copy
