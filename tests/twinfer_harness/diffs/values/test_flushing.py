"""A device that flushes compares subnormals as zeros, but may pass them on unflushed."""

import numpy as np
import pytest

from support.checking import Sketch
from twinfer import ops
from twinfer.graph.network import Derivation
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.verdict import Verdict

X = np.float32([[[-1e-40, 0, 2e-40, -1e-40, 1, -2]]])
PAIRS = ops.Window((2,), (2,), (1,), ((0, 0),))

CHOICES = {
    "max": (lambda s, x: s.f("max", x, s.f("neg", x)), [-1e-40, 0, -2e-40, -1e-40, 1, 2]),
    "min": (lambda s, x: s.f("min", x, s.f("neg", x)), [1e-40, 0, 2e-40, 1e-40, -1, -2]),
    "prelu": (lambda s, x: s.f("prelu", x, s.f("abs", x)), [-1e-40, 0, 2e-40, -1e-40, 1, -4]),
    "relu": (
        lambda s, x: s.add(ops.Elementwise(ops.Function.CLAMP, (0.0, np.inf)), x),
        [-1e-40, 0, 2e-40, -1e-40, 1, 0],
    ),
    "max pool": (lambda s, x: s.add(ops.MaxPool(PAIRS), x), [-1e-40, -1e-40, 1]),
}


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize(("first", "verdict"), [(None, Verdict.AGREE), (1e-37, Verdict.DISAGREE)])
def test_any_of_the_flushed_values_may_be_chosen_but_no_normal_one(name, first, verdict):
    choose, chosen = CHOICES[name]
    s = Sketch()
    y = choose(s, s.input("x", X.shape))
    s.output(y, "y")
    got = np.float32([[[first or chosen[0], *chosen[1:]]]])
    (judgement,) = ValueJudge(s.build(), {"x": X}).step([(Derivation(y), got)])
    assert judgement.verdict is verdict
