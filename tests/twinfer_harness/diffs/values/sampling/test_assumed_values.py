"""`compare` on results whose length or branch depends on data."""

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node

from support.onnx_models import make_model, run_onnxruntime
from twinfer.importers.arguments import Arguments
from twinfer.importers.sources import open_model
from twinfer_harness.compare import compare
from twinfer_harness.results.arithmetic import ARITHMETICS
from twinfer_harness.selftest.dumps.imitation import imitate
from twinfer_harness.verdict import Verdict

AGREE, DISAGREE, INCONCLUSIVE = Verdict
X = np.float32([1, 1e-4, -1, 2])


def above_half(results, body, size=4):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        graph (float[{size}] x) => ({results}) <float half = {{0.5}}, int64 one = {{1}}> {{
            p = Sigmoid(x)
            mask = Greater(p, half)
            {body}
        }}
    """)


def verdict(model, arithmetic="float16", x=X, **results):
    dump = {"x": x} | {name: np.asarray(y) for name, y in results.items()}
    return compare(model, dump, arithmetic=arithmetic).verdict


@pytest.mark.parametrize(
    ("places", "right"),
    [
        *(([0, 3], AGREE), ([0, 1, 3], AGREE)),
        *(([0, 1], DISAGREE), ([0, 2], DISAGREE), ([3, 0], DISAGREE), ([0, 0], DISAGREE)),
        *(([0], DISAGREE), ([0, 1, 2, 3], DISAGREE), ([0, 2, 3], DISAGREE)),
    ],
)
def test_a_list_may_lose_only_a_member_that_rounding_tips(places, right):
    assert verdict(above_half("int64[1, N] y", "y = NonZero(mask)"), y=[places]) is right


def test_a_length_that_only_a_coarser_arithmetic_gives_disagrees():
    model = above_half("int64[1, N] y", "y = NonZero(mask)")
    (finding,) = compare(model, {"x": X, "y": np.int64([[0, 3]])}).findings
    assert (finding.verdict, finding.message) == (DISAGREE, "its shape is [1, 2], not [1, 3]")


@pytest.mark.full
def test_a_dumped_mask_settles_the_length():
    model = above_half("int64[1, N] y", "y = NonZero(mask)")
    mask = [True, False, False, True]
    assert verdict(model, mask=mask, y=[[0, 3]]) is AGREE
    assert verdict(model, mask=mask, y=[[0, 1]]) is DISAGREE


@pytest.mark.full
def test_equal_elements_may_all_tip_at_once():
    x = np.float32([*range(1, 41), *[1e-4] * 40, -1])
    model = above_half("int64[1, N] y", "y = NonZero(mask)", len(x))
    assert verdict(model, x=x, y=[np.arange(40)]) is AGREE
    assert verdict(model, x=x, y=[np.arange(39)]) is DISAGREE


@pytest.mark.full
def test_the_values_of_a_shorter_list_are_still_judged():
    model = above_half("float[N] y", "y = Compress(p, mask)")
    kept = np.float16(1 / (1 + np.exp(-X[[0, 3]])))
    assert verdict(model, y=kept) is AGREE
    assert verdict(model, y=kept * np.float16(1.01)) is DISAGREE


@pytest.mark.full
@pytest.mark.parametrize(("places", "right"), [([0, 3], AGREE), ([0, 1, 3], DISAGREE)])
def test_lists_of_one_count_must_match(places, right):
    model = above_half("float[1, N] y, int64[1, N] z", "z = NonZero(mask) y = Gather(x, z)")
    assert verdict(model, y=[X[[0, 3]]], z=[places]) is right


@pytest.mark.full
def test_each_of_two_counts_may_tip():
    model = above_half("float[N] y, int64[1, N] z", "y = Compress(x, mask) z = NonZero(mask)")
    assert verdict(model, y=X[[0, 3]], z=[[0, 3]]) is AGREE


@pytest.mark.full
def test_rounding_may_merge_unique_values():
    model, x = above_half("float[N] y", "y = Unique(p)"), np.float32([1, 1 + 1e-5, -1, 2])
    merged = np.unique(np.float16(1 / (1 + np.exp(-x))))
    assert len(merged) == 3
    assert verdict(model, x=x, y=merged) is not DISAGREE
    assert verdict(model, x=x, y=merged[:2]) is DISAGREE


@pytest.mark.full
def test_a_summary_of_a_list_in_doubt_is_no_alarm():
    model = above_half("float[1] y", "kept = Compress(x, mask) y = ReduceMean(kept)")
    assert verdict(model, y=np.float32([1.5])) is not DISAGREE
    assert verdict(model, y=np.float32([40])) is DISAGREE


def test_a_condition_in_doubt_may_take_either_branch():
    body = """
        second = Gather(mask, one)
        y = If(second) <
            then_branch = a () => (float[4] z) { z = Neg(x) },
            else_branch = b () => (float[4] z) { z = Abs(x) }
        >
    """
    model = above_half("float[4] y", body)
    assert verdict(model, y=-X) is verdict(model, y=abs(X)) is AGREE
    assert verdict(model, y=X) is verdict(model, "float32", y=abs(X)) is DISAGREE


def detector(seed):
    """It lists the boxes that are kept, with their scores and places."""
    random = np.random.default_rng(seed)
    weights = {f"w{i}": random.standard_normal((32, 32), np.float32) / 4 for i in range(4)}
    weights |= {"ws": weights["w0"][:1, None], "wb": weights["w1"][None, :, :4] * 4}
    weights |= {"k": np.int64([100]), "t": np.float32([0.5]), "third": np.int64(2)}
    nodes, x = [], "x"
    for i in range(4):
        nodes.append(make_node("MatMul", [x, f"w{i}"], [f"m{i}"]))
        nodes.append(make_node("Tanh", [f"m{i}"], [x := f"r{i}"]))
    nodes += [
        make_node("Transpose", [x], ["columns"]),
        make_node("MatMul", ["ws", "columns"], ["logits"]),
        make_node("Sigmoid", ["logits"], ["p"]),
        make_node("MatMul", [x, "wb"], ["corners"]),
        make_node("NonMaxSuppression", ["corners", "p", "k", "t", "t"], ["kept"]),
        make_node("Gather", ["kept", "third"], ["at"], axis=1),
        make_node("Gather", ["corners", "at"], ["boxes"], axis=1),
        make_node("Gather", ["p", "at"], ["scores"], axis=2),
    ]
    inputs = {"x": random.standard_normal((200, 32), np.float32)}
    return nodes, inputs, weights


@pytest.mark.full
@pytest.mark.parametrize("outputs", [["kept"], ["boxes", "scores"]])
@pytest.mark.parametrize("arithmetic", ["float16", "bfloat16"])
@pytest.mark.parametrize("seed", range(2))
def test_a_detector_gets_a_verdict_in_reduced_arithmetic(seed, arithmetic, outputs):
    nodes, inputs, weights = detector(seed)
    model = make_model(nodes, inputs, outputs, weights)
    read, found = open_model(model), []
    for _ in range(2):  # The second import has the count of the rounded run.
        network = read({}, Arguments(inputs, found))
        values = imitate(network, inputs, ARITHMETICS[arithmetic])
        found = [values[network.outputs[x]].tobytes() for x in network.signature.assumptions]
    dump = inputs | {name: values[network.outputs[name]] for name in outputs}

    def judged(change):
        changed = dump | {name: change(dump[name], name == "boxes") for name in outputs[:1]}
        return compare(model, changed, arithmetic=arithmetic).verdict

    assert judged(lambda y, is_boxes: y) is AGREE
    assert (
        judged(lambda y, is_boxes: y * np.float32(1.2) if is_boxes else np.add(y, [0, 0, 1]))
        is DISAGREE
    )
    assert judged(lambda y, is_boxes: np.flip(y, int(is_boxes))) is not AGREE
    assert compare(model, inputs | run_onnxruntime(model, inputs)).verdict is AGREE
