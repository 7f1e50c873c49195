"""Buckets of positions as T5 has them, whose logarithms lie on the edges of buckets."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from support.onnx_models import make_model
from twinfer_harness.compare import compare
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full

RANDOM = np.random.default_rng(0)
DISTANCES = np.abs(np.arange(80)[:, None] - np.arange(80)).clip(8).astype(np.float32) / 8
TABLE = RANDOM.standard_normal(9).astype(np.float32) / 20
X = RANDOM.standard_normal((80, 80)).astype(np.float32)
WEIGHTS = [RANDOM.standard_normal((80, 80)).astype(np.float32) / 9 for _ in range(5)]


def judged(lowered=(), factor=np.asarray, table=TABLE, **options):
    """The verdict on a runtime that puts the distances `lowered` into the bucket below."""
    nodes = [
        make_node("Log", ["distances"], ["logs"]),
        make_node("Div", ["logs", "base"], ["scaled"]),
        make_node("Floor", ["scaled"], ["whole"]),
        make_node("Cast", ["whole"], ["buckets"], to=TensorProto.INT64),
        make_node("Gather", ["table", "buckets"], ["bias"]),
        make_node("Add", ["x", "bias"], ["h0"]),
        *(make_node("MatMul", [f"h{i}", f"w{i}"], [f"h{i + 1}"]) for i in range(5)),
    ]
    constants = {"distances": DISTANCES, "base": np.float32(np.log(2) / 2), "table": table}
    constants |= {f"w{i}": w for i, w in enumerate(WEIGHTS)}
    y = X + table[np.int64(2 * np.log2(DISTANCES) + 1e-4) - np.isin(DISTANCES * 8, lowered)]
    for w in WEIGHTS:
        y = factor(y) @ factor(w)
    return compare(make_model(nodes, {"x": X}, ["h5"], constants), {"x": X, "h5": y}, **options)


@pytest.mark.parametrize("lowered", [[], [16], [32, 64], [16, 32, 64]])
def test_each_tie_may_fall_either_way_and_the_verdict_stays_sharp(lowered):
    result = judged(lowered)
    assert result.verdict is Verdict.AGREE
    assert result.judgements[0].sampled.smallest_fault < 1e-5


@pytest.mark.parametrize("step", [1e-4, -1e-4])
@pytest.mark.parametrize("lowered", [[32], [16, 32], [64], [16, 64]])
def test_a_tie_that_changes_little_is_settled_beside_those_that_change_much(lowered, step):
    table = TABLE * 100
    table[2] = table[1] + step
    assert judged(lowered, table=table).verdict is Verdict.AGREE


def test_a_wrong_bucket_that_is_no_tie_disagrees():
    assert judged([79]).verdict is Verdict.DISAGREE


def test_the_ties_do_not_hide_a_coarser_arithmetic():
    def halved(x):
        return x.astype(np.float16).astype(np.float32)

    assert judged([32], halved).fits == "tf32"
    assert judged([32], halved, arithmetic="tf32").verdict is Verdict.AGREE
