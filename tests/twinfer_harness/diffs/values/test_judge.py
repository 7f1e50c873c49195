"""Steps, copies, layouts and returned arrays."""

import math

import numpy as np
import pytest

from twinfer.graph import ops
from twinfer.graph.builder import NetworkBuilder
from twinfer.graph.network import Derivation
from twinfer.graph.ops import Function
from twinfer.numpy_backend.operators import evaluate_network
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.verdict import Verdict

AGREE, DISAGREE, INCONCLUSIVE = Verdict
MOVES = (ops.Transpose((1, 2, 0)), ops.Reshape((12, 2)))


@pytest.fixture
def network():
    builder = NetworkBuilder()
    x = builder.input("x", (2, 3, 4))
    a = builder.add(ops.Elementwise(Function.EXP), x, name="a", node="exp")
    b = builder.add(ops.Elementwise(Function.TANH), a, name="b", node="tanh")
    builder.output(b, "y")
    builder.output(builder.add(ops.Reshape((24,)), b, name="c", node="flatten"), "flat")
    return builder.build()


@pytest.fixture
def values(network, rng):
    return evaluate_network(network, {"x": rng.uniform(-2, 0, (2, 3, 4)).astype(np.float32)})


@pytest.fixture
def judge(network, values):
    return ValueJudge(network, {"x": values["x"]})


def store(judge, **arrays):
    return [j.verdict for j in judge.step([(Derivation(name), x) for name, x in arrays.items()])]


def moved(x):
    return x.transpose(1, 2, 0).reshape(12, 2)


def nudged(x):
    return np.nextafter(x, np.float32(math.inf))


def test_a_judgement_names_the_piece(judge, values):
    (judgement,) = judge.step([(Derivation("b"), values["b"])])
    assert (judgement.tensor, judgement.nodes) == ("b", ("exp", "tanh"))
    assert (judgement.verdict, judgement.reason, judgement.elements) == (AGREE, "", 24)
    assert 0 < judgement.worst_ratio < 1


def test_one_fault_gives_one_finding(judge, values):
    assert store(judge, a=2 * values["a"]) == [DISAGREE]
    assert store(judge, b=np.tanh(2 * values["a"])) == [AGREE]


def test_outputs_of_one_step_do_not_vouch_for_each_other(judge, values):
    assert store(judge, a=2 * values["a"], b=np.tanh(2 * values["a"])) == [DISAGREE, DISAGREE]


def test_the_worst_element_is_in_the_models_layout(judge, values):
    got = values["a"].copy()
    got[1, 0, 2] = 9
    (judgement,) = judge.step([(Derivation("a", MOVES), moved(got))])
    assert (judgement.failures, judgement.worst.index, judgement.worst.got) == (1, (1, 0, 2), 9)
    assert judgement.worst.expected == pytest.approx(values["a"][1, 0, 2])


@pytest.mark.parametrize(("change", "verdict"), [(np.copy, AGREE), (nudged, DISAGREE)])
def test_a_second_copy_must_equal_the_first(judge, values, change, verdict):
    copy = (Derivation("a", MOVES), moved(change(values["a"])))
    assert [j.verdict for j in judge.step([(Derivation("a"), values["a"]), copy])][1] is verdict
    assert store(judge, a=change(change(values["a"]))) == [verdict]
    assert store(judge, x=change(values["x"])) == [verdict]


@pytest.mark.parametrize("factor", [1, 2])
def test_a_bad_copy_gives_one_finding_whichever_is_read(judge, values, factor):
    assert store(judge, x=2 * values["x"]) == [DISAGREE]
    assert store(judge, a=np.exp(factor * values["x"])) == [AGREE]


@pytest.mark.parametrize(
    ("derivation", "change", "verdict"),
    [
        (Derivation("nothing"), np.copy, INCONCLUSIVE),
        (Derivation("a", (ops.Reshape((5,)),)), np.copy, INCONCLUSIVE),
        (Derivation("a", MOVES), np.copy, INCONCLUSIVE),
        (Derivation("a"), np.ravel, DISAGREE),
        (Derivation("a"), np.float64, DISAGREE),
    ],
)
def test_an_array_that_does_not_fit_never_agrees(judge, values, derivation, change, verdict):
    (judgement,) = judge.step([(derivation, change(values["a"]))])
    assert judgement.verdict is verdict
    assert judgement.reason
    assert store(judge, b=values["b"]) == [AGREE]


def test_returned_arrays_must_equal_the_judged_copy(judge, values):
    store(judge, b=values["b"])
    for name, array in (("y", values["b"]), ("flat", values["c"])):
        exact = judge.returned(name, array)
        assert (exact.tensor, exact.verdict, exact.worst_ratio) == (name, AGREE, 0)
    assert judge.returned("y", nudged(values["b"])).verdict is DISAGREE
    assert judge.returned("flat", nudged(values["c"])).verdict is DISAGREE
    assert judge.returned("y", values["c"]).verdict is DISAGREE


def test_an_output_that_was_never_stored_is_judged_with_bounds(judge, values):
    assert judge.returned("y", 2 * values["b"]).verdict is DISAGREE
    assert judge.returned("y", nudged(values["b"])).verdict is AGREE


def test_the_caller_may_reuse_its_arrays(judge, values):
    values["x"][...] = 0
    assert store(judge, b=values["b"]) == [AGREE]
    values["b"][...] = 0
    assert judge.returned("y", values["b"]).verdict is DISAGREE


def test_a_deep_piece_needs_no_recursion(chain):
    piece = chain([1.5])
    for _ in range(1500):
        piece.then(Function.NEG)
    assert piece.verdict([1.5]) == "agree"
