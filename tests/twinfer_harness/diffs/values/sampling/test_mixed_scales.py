"""A fault among small elements must show, however large the others are."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from support.onnx_models import make_model
from twinfer.importers import read_model
from twinfer_harness.compare import compare
from twinfer_harness.results.arithmetic import ARITHMETICS
from twinfer_harness.selftest.dumps.imitation import imitate
from twinfer_harness.verdict import Verdict

pytestmark = pytest.mark.full

FOUR = ["float32", "tf32", "float16", "bfloat16"]


def verdicts(head, constants, rows, arithmetic, spoil):
    """On six layers and then `head`: those of an honest output, and of one that is spoilt."""
    random, nodes = np.random.default_rng(rows), []
    inputs = {"h0": random.standard_normal((rows, 32)).astype(np.float32)}
    for i in range(6):
        constants[f"w{i}"] = random.standard_normal((32, 32)).astype(np.float32) / 5
        nodes.append(make_node("MatMul", [f"h{i}", f"w{i}"], [f"m{i}"]))
        nodes.append(make_node("Tanh", [f"m{i}"], [f"h{i + 1}"]))
    model = make_model([*nodes, *head], inputs, ["y"], constants)
    network = read_model(model)
    y = imitate(network, inputs, ARITHMETICS[arithmetic])[network.outputs["y"]]
    gain = np.float32(1 + 60 * max(ARITHMETICS[arithmetic].factors.unit, 1e-6))
    dumps = (inputs | {"y": got} for got in (y, np.where(spoil, y * gain, y)))
    return [compare(model, dump, arithmetic=arithmetic).verdict for dump in dumps]


@pytest.mark.parametrize("rows", [16, 500])
@pytest.mark.parametrize("arithmetic", FOUR)
def test_a_score_beside_boxes_in_pixels(arithmetic, rows):
    is_score = np.arange(32) == 31
    head = [make_node("Sigmoid", ["h6"], ["s"]), make_node("Mul", ["s", "scales"], ["y"])]
    scales = {"scales": np.where(is_score, 1, 640).astype(np.float32)}
    assert verdicts(head, scales, rows, arithmetic, is_score) == [Verdict.AGREE, Verdict.DISAGREE]


@pytest.mark.parametrize("function", ["Identity", "LogSoftmax"])
@pytest.mark.parametrize("kept", [4, 31])
@pytest.mark.parametrize("arithmetic", FOUR)
def test_classes_beside_masked_ones(arithmetic, kept, function):
    is_kept = np.arange(32) < kept
    head = [make_node("Add", ["h6", "mask"], ["z"]), make_node(function, ["z"], ["y"])]
    mask = {"mask": np.where(is_kept, 0, -1e4 if "16" in arithmetic else -1e9).astype(np.float32)}
    assert verdicts(head, mask, 4, arithmetic, is_kept) == [Verdict.AGREE, Verdict.DISAGREE]


def test_a_half_tensor_underflows_although_bfloat16_is_declared():
    x = np.float32(np.random.default_rng(0).standard_normal((4, 50)) * [[1], [1], [1], [1e-10]])
    nodes = [
        make_node("Sin", ["x"], ["s"]),
        make_node("Cast", ["s"], ["y"], to=TensorProto.FLOAT16),
    ]
    model, dump = make_model(nodes, {"x": x}, ["y"], {}), {"x": x, "y": np.float16(np.sin(x))}
    assert compare(model, dump, arithmetic="bfloat16").verdict is Verdict.AGREE
