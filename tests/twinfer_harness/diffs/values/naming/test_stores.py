"""`fits` on float32 probabilities, whose logits were stored in 16 bits."""

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import make_node

from support.onnx_models import make_model, run_onnxruntime
from twinfer_harness.compare import compare
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((1, 64)).astype(np.float32)
W = RANDOM.standard_normal((64, 3)).astype(np.float32) / 4
FUNCTIONS = ["Softmax", "LogSoftmax", "Sigmoid"]


def judged(function, logits, x=X, w=W, **options):
    """The verdict on a classifier whose runtime has these logits."""
    head = [make_node(function, ["z"], ["p"]), make_node("Transpose", ["p"], ["y"])]
    logits = {"z": logits.astype(np.float32)}
    got = run_onnxruntime(make_model(head, logits, ["y"], {}), logits)
    nodes = [make_node("MatMul", ["x", "w"], ["z"]), *head]
    return compare(make_model(nodes, {"x": x}, ["y"], {"w": w}), {"x": x} | got, **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_three_probabilities_name_the_format_of_their_logits(function, dtype):
    assert judged(function, (X @ W).astype(dtype)).fits == np.dtype(dtype).name


@pytest.mark.parametrize("function", FUNCTIONS)
def test_logits_that_are_as_far_off_but_on_no_grid_are_not_named(function):
    for gain in 1.0003, 0.9996, 1.003:
        result = judged(function, X @ W * gain)
        assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)


def test_bfloat16_logits_are_named_where_half_precision_is_declared():
    x = RANDOM.standard_normal((32, 64)).astype(np.float32)
    brain = [a.astype(ml_dtypes.bfloat16).astype(np.float32) for a in (x, W)]
    logits = np.matmul(*brain).astype(ml_dtypes.bfloat16)
    assert judged("Softmax", logits, x, arithmetic="float16").fits == "bfloat16"


def test_logits_that_are_halves_in_any_arithmetic_are_no_mark():
    x, w = np.rint(X * 4) / 4, np.rint(RANDOM.standard_normal((64, 12)) * 4).astype(np.float32) / 16
    result = judged("Softmax", x @ w + (np.arange(12) == 3) / 4000, x, w)
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)


@pytest.mark.parametrize("function", ["Softmax", "Sigmoid"])
def test_lost_logits_give_a_half_which_is_no_mark(function):
    w = np.stack([W[:, 0], W[:, 0] * 1.0005], 1) if function == "Softmax" else W[:, :1] / 9000
    result = judged(function, 0 * (X @ w), w=w)
    assert (result.verdict, result.fits) == (Verdict.DISAGREE, None)
