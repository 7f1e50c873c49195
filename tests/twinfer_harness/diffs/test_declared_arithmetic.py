"""`check` on a backend that computes more coarsely than the model's types."""

from functools import partialmethod
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import twinfer
from twinfer.compiler.options import options_for
from twinfer.graph import ops
from twinfer.graph.network import Derivation
from twinfer.numpy_backend.backend import NumpyWorkload
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.check import check
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.inputs.sketch import Sketch
from twinfer_harness.reports.report import as_json
from twinfer_harness.results.arithmetic import ARITHMETICS, of_precision
from twinfer_harness.selftest.dumps.imitation import imitate
from twinfer_harness.verdict import Verdict

AGREE, DISAGREE = Verdict.AGREE, Verdict.DISAGREE
BF16 = ml_dtypes.bfloat16


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def product(rows, terms, columns):
    builder = twinfer.NetworkBuilder()
    x, weights = builder.input("x", (rows, terms)), builder.constant(normal(terms, columns), "w")
    builder.output(builder.add(ops.MatMul(), x, weights, name="y"))
    return builder.build()


def checked(network, factor, terms=slice(None), **settings):
    def coarse(self, op, operands):
        x, weights = (factor(each).astype(np.float32) for each in operands)
        return evaluate(op, [x[:, terms], weights[terms]])

    with mock.patch.object(NumpyWorkload, "evaluate", coarse):
        return check(network, twinfer.backend("reference"), **settings)


@pytest.mark.parametrize(("name", "dtype"), [("tf32", np.float16), ("bfloat16", BF16)])
def test_coarse_factors_agree_once_declared_and_a_lost_term_still_shows(name, dtype):
    network, factor = product(16, 256, 32), lambda x: x.astype(dtype)
    undeclared = checked(network, factor)
    assert (undeclared.verdict, undeclared.findings[0].fits) == (DISAGREE, name)
    assert checked(network, factor, arithmetic=name).verdict is AGREE
    for declared in None, name:
        faulty = checked(network, factor, slice(-1), arithmetic=declared)
        assert (faulty.verdict, faulty.findings[0].fits) == (DISAGREE, None)


@pytest.mark.parametrize("terms", [8192, 40_000])
def test_a_long_sum_of_a_step_cannot_hide_half_precision(terms):
    network = product(2, terms, 8)
    assert checked(network, np.asarray).verdict is AGREE
    assert checked(network, np.float16).verdict is DISAGREE


def test_a_step_may_store_bfloat16_and_must_round_it_to_nearest():
    s = Sketch()
    x = s.x(1000)
    network = s.done(y := s.add(ops.Elementwise(ops.Function.TANH), x))

    def verdict(stored):
        judge = ValueJudge(network, {x: normal(1000)}, of_precision("bfloat16"))
        return judge.step([(Derivation(y), stored.astype(BF16))])[0].verdict

    exact = np.tanh(normal(1000))
    assert verdict(exact) is AGREE
    assert verdict((exact.view("u4") & 0xFFFF0000).view("f4")) is DISAGREE


def test_a_product_under_a_bfloat16_precision_is_sampled():
    network, inputs = product(16, 512, 32), {"x": normal(16, 512)}
    y = imitate(network, inputs, ARITHMETICS["bfloat16"])["y"]

    def verdict(precision, stored):
        judge = ValueJudge(network, inputs, of_precision(precision))
        return judge.step([(Derivation("y"), stored.astype(BF16))])[0].verdict

    assert verdict("bfloat16", y) is AGREE
    assert verdict("bfloat16", y * 1.02) is verdict("float32", y) is DISAGREE


def two_products():
    s = Sketch()
    return s.done(s.add(ops.MatMul(), s.add(ops.MatMul(), s.x(32, 64), s.w(64, 64)), s.w(64, 48)))


def test_the_result_fits_an_arithmetic_only_if_every_disagreement_does():
    def coarse(self, op, operands, lost=0):
        x, weights = (each.astype(np.float16).astype(np.float32) for each in operands)
        x[:, -1] *= weights.shape[1] != lost
        return evaluate(op, [x, weights])

    for lost, fits, whole in (0, ["tf32", "tf32"], "tf32"), (48, ["tf32", None], None):
        with mock.patch.object(NumpyWorkload, "evaluate", partialmethod(coarse, lost=lost)):
            report = as_json(check(two_products(), twinfer.backend("reference")), "model")
        assert ([x["fits"] for x in report["findings"]], report["fits"]) == (fits, whole)


def test_a_tensor_that_is_too_small_for_a_mark_fits_what_a_later_one_shows():
    def coarse(self, op, operands):
        return evaluate(op, [x.astype(np.float16).astype(np.float32) for x in operands])

    s = Sketch()
    small = s.add(ops.MatMul(), s.x(1, 16), s.w(16, 2))
    network = s.done(s.add(ops.MatMul(), s.f("mul", small, s.x(64, 2)), s.w(2, 48)))
    with mock.patch.object(NumpyWorkload, "evaluate", coarse):
        result = check(network, twinfer.backend("reference"))
    assert (result.findings[0].step, result.findings[0].fits) == (2, "tf32")


@pytest.mark.full
def test_a_bfloat16_precision_that_is_judged_as_float32_is_named(main_device):
    backend = twinfer.backend("opencl", main_device)
    options = options_for([backend], "bfloat16")
    s = Sketch()
    image = s.add(ops.Conv(ops.Window((3, 3))), s.x(1, 32, 34, 34), s.w(32, 32, 3, 3))
    image = s.add(ops.Conv(ops.Window((1, 1))), image, s.w(32, 32, 1, 1))
    for network in two_products(), s.done(image):
        result = check(network, backend, options=options, arithmetic="float32")
        assert (result.verdict, result.fits) == (DISAGREE, "bfloat16")


@pytest.mark.parametrize(
    ("factor", "gain", "fits"),
    [(BF16, 1, "bfloat16"), (BF16, 1.02, None), (np.float32, 1.002, None)],
)
def test_a_bfloat16_store_alone_is_no_mark_of_bfloat16_factors(factor, gain, fits):
    network, inputs = product(16, 256, 32), {"x": normal(16, 256)}
    x, weights = (a.astype(factor).astype(np.float32) for a in (inputs["x"], normal(256, 32)))
    judge = ValueJudge(network, inputs)
    (judgement,) = judge.step([(Derivation("y"), (x @ weights * gain).astype(BF16))])
    assert judgement.verdict is DISAGREE
    fit = judge.fit("y")
    assert (fit.arithmetic.name if fit and fit.has_marks else None) == fits
