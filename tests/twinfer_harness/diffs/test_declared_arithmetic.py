"""`check` on a backend that computes more coarsely than the model's types."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import twinfer
from twinfer.graph import ops
from twinfer.graph.network import Derivation
from twinfer.numpy_backend.backend import NumpyWorkload
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.check import check
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.inputs.sketch import Sketch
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
