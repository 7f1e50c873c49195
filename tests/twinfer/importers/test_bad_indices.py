"""Every operator that takes indices or divisors refuses those that have no result."""

import numpy as np
import pytest

import twinfer
from support.onnx_models import single_node
from support.operands import Input

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)
WHOLE = np.array([6, -7])

# The operator, its operands with None for the one that is varied, and a good and a bad value.
# A bad point would lie within the data if its coordinates were only multiplied out.
CASES = [
    ("Gather", [DATA, None], [1, -2], [1, 2]),
    ("GatherElements", [DATA, None], [[1, 0, -2]], [[1, 0, -3]]),
    ("GatherND", [DATA, None], [[0, -3]], [[0, 3]]),
    ("GatherND", [DATA, None], [[1]], [[-3]]),
    ("ScatterND", [DATA, None, np.ones(1, np.float32)], [[-2, 2]], [[1, -4]]),
    ("ScatterElements", [DATA, None, DATA[:1]], [[1, 0, -1]], [[1, 2, -1]]),
    ("Div", [WHOLE, None], [2, -1], [2, 0]),
    ("Mod", [WHOLE, None], [2, -1], [0, 1]),
]
each_case = pytest.mark.parametrize(("kind", "operands", "good", "bad"), CASES)


def model_of(kind, operands, varied):
    model, _ = single_node(kind, *(varied if x is None else x for x in operands))
    return model


@each_case
def test_at_run_time(kind, operands, good, bad, main_device):
    source = model_of(kind, operands, Input(np.array(good)))
    for model in twinfer.load(source, "reference"), twinfer.load(source, device=main_device):
        with pytest.raises(twinfer.OperandError, match="node 'subject'"):
            model.run({"x1": np.array(bad)})
        folded = twinfer.load(model_of(kind, operands, np.array(good)), "reference").run({})
        np.testing.assert_equal(model.run({"x1": np.array(good)}), folded)


@each_case
def test_at_load(kind, operands, good, bad):
    with pytest.raises(twinfer.ModelError, match="'subject'"):
        twinfer.load(model_of(kind, operands, np.array(bad)), "reference")


def test_one_hot_takes_any_index():
    source, inputs = single_node("OneHot", Input(np.array([1, 7, -9])), np.array(2), DATA[0, :2])
    assert twinfer.load(source, "reference").run(inputs)["y0"].tolist() == [[0, 1], [0, 0], [0, 0]]
