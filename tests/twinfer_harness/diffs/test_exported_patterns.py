"""What exporters write for common layers gets a verdict, at full and at half precision."""

import numpy as np
import onnx.parser
import pytest

import twinfer
from support.checking import assert_agrees
from support.operands import noise
from twinfer.importers import read_model
from twinfer_harness.inputs.generated import generate_inputs


def network(text, opset=18):
    head = f'<ir_version: 8, opset_import: ["": {opset}]>'
    return read_model(onnx.parser.parse_model(f"{head} exported {text}"))


def test_log_softmax_is_conclusive(main_device):
    assert_agrees(
        network("(float[5, 30] x) => (float[5, 30] y) { y = LogSoftmax(x) }"), main_device
    )


def test_masked_attention_with_a_nan_guard_warns_of_nothing(main_device):
    attention = network("""(float[2, 4, 4] x, bool[4, 4] mask)
    => (float[2, 4, 4] y, float[2, 4, 4] weights)
    <float zero = {0}, float lowest = {-3.4028235e38}> {
        scores = MatMul(x, x)
        bias = Where(mask, zero, lowest)
        logits = Add(scores, bias)
        weights = Softmax(logits)
        undefined = IsNaN(weights)
        guarded = Where(undefined, zero, weights)
        y = MatMul(guarded, x)
    }""")
    result = assert_agrees(attention, main_device)
    assert max(judgement.peak for _, judgement in result.judgements) > 1e38
    assert result.warnings == []


@pytest.mark.parametrize("size", [1000, 1e-4])
def test_the_squares_of_a_norm_keep_their_range_at_half_precision(main_device, size):
    norm = network("""(float[8, 8] x) => (float[8, 8] y)
    <float two = {2}, float epsilon = {1e-12}, int64[1] last = {-1}> {
        hidden = Neg(x)
        squares = Pow(hidden, two)
        mean = ReduceMean(squares, last)
        shifted = Add(mean, epsilon)
        root = Sqrt(shifted)
        y = Div(hidden, root)
    }""")
    inputs = {"x": noise(8, 8) * np.float32(size)}
    result = assert_agrees(norm, main_device, inputs, options=twinfer.Options(precision="float16"))
    assert result.drift["y"] < 2**-9


def test_pytorchs_test_for_infinity_needs_no_float64(main_device):
    test = network("(float[4] x) => (bool[4] y) { wide = Cast<to = 11>(x)  y = IsInf(wide) }")
    assert_agrees(test, main_device, {"x": np.float32([1, np.inf, -np.inf, np.nan])})


def test_generated_tokens_span_a_table_whose_negative_indices_are_wrapped():
    embedding = network("""(int64[99] ids, float[50, 2] table) => (float[99, 2] y)
    <int64 zero = {0}, int64 count = {50}> {
        is_negative = Less(ids, zero)
        wrapped = Add(ids, count)
        rows = Where(is_negative, wrapped, ids)
        y = Gather(table, rows)
    }""")
    assert 40 < generate_inputs(embedding, 0)["ids"].max() < 50
