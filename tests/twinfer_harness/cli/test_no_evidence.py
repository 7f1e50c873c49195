"""A run that shows nothing is no pass, and the default inputs avoid steps that see only NaN."""

import json

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from support import reference_faults as faults
from support.onnx_models import make_model
from twinfer_harness.diffs.paths import Copying

SHAPE = (1, 12, 4, 4)
NOISE = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype("float32")
LOG = make_node("Log", ["x"], ["l"])
NORM = make_node("InstanceNormalization", ["l", "ones", "ones"], ["n"])


@pytest.fixture
def model(tmp_path):
    """Saves the given nodes, which make `n`, then a depthwise convolution and an ArgMax."""

    def save(*nodes):
        convolution = make_node("Conv", ["n", "w"], ["d"], "depthwise", group=12, pads=[1] * 4)
        nodes = [*nodes, convolution, make_node("ArgMax", ["d"], ["y"], axis=1)]
        weights = np.random.default_rng(1).standard_normal((12, 1, 3, 3)).astype("float32")
        constants = {"w": weights, "ones": np.ones(12, "float32")}
        onnx.save(make_model(nodes, {"x": SHAPE}, ["y"], constants), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return save


@pytest.fixture
def check(twinfer_command):
    flags = "--backend", "reference", "--in-process", "--no-bisect"
    return lambda *words: twinfer_command("check", *words, *flags)


def test_default_inputs_show_a_fault_behind_a_logarithm(check, model):
    assert check(model(LOG, NORM)).status == 0
    with faults.last_channel_lost():
        status, out, _ = check(model(LOG, NORM))
    assert (status, "depthwise" in out) == (1, True)


@pytest.mark.parametrize(
    ("nodes", "x", "cause"),
    [
        ([LOG, NORM], NOISE, "all NaN"),
        ([make_node("Log", ["x"], ["n"])], NOISE, "nearly all NaN"),
        ([make_node("Exp", ["x"], ["n"])], NOISE + 100, "all NaN or infinite"),
    ],
)
def test_own_inputs_that_blind_a_step_are_inconclusive(check, model, tmp_path, nodes, x, cause):
    np.save(tmp_path / "x.npy", x)
    status, out, _ = check(model(*nodes), "--input", tmp_path / "x.npy")
    assert (status, cause in out) == (4, True)


def test_a_model_that_no_input_keeps_finite_is_inconclusive(check, model):
    nodes = [make_node("Exp", ["x"], ["e"]), make_node("Neg", ["e"], ["m"])]
    assert check(model(*nodes, make_node("Log", ["m"], ["n"]))).status == 4


def test_nan_that_is_selected_away_is_no_alarm(check, model, tmp_path):
    np.save(tmp_path / "x.npy", NOISE)
    nodes = [LOG, make_node("IsNaN", ["l"], ["c"]), make_node("Where", ["c", "x", "l"], ["n"])]
    assert check(model(*nodes), "--input", tmp_path / "x.npy").status == 0


@pytest.mark.parametrize("dumped", [("n", "d"), ()])
def test_a_dump_of_nan_from_nan_is_inconclusive(twinfer_command, model, tmp_path, dumped):
    blank = np.full(SHAPE, np.nan, "float32")
    arrays = {"x": blank, "y": np.zeros((1, 1, 4, 4), "int64")} | dict.fromkeys(dumped, blank)
    np.savez(tmp_path / "dump.npz", **arrays)
    path = model(make_node("Relu", ["x"], ["n"]))
    status, _, _ = twinfer_command("compare", path, tmp_path / "dump.npz", "--json", tmp_path / "r")
    report = json.loads((tmp_path / "r").read_text())
    assert {tensor["verdict"] for tensor in report["tensors"]} == {"inconclusive"}
    assert (status, report["tensors_to_add"]) == (4, [])


def test_run_gives_finite_outputs_too(echo, tmp_path):
    onnx.save(make_model([LOG], {"x": SHAPE}, ["l"]), tmp_path / "m.onnx")
    assert np.isfinite(echo(tmp_path / "m.onnx")["l"]).all()


@pytest.mark.parametrize(
    "node", [make_node("Identity", ["x"], ["y"]), make_node("Exp", ["c"], ["y"])]
)
def test_a_model_that_computes_nothing_is_inconclusive_unless_a_copy_is_wrong(
    check, tmp_path, monkeypatch, node
):
    onnx.save(make_model([node], {"x": SHAPE}, ["y"], {"c": NOISE}), tmp_path / "m.onnx")
    status, out, _ = check(tmp_path / "m.onnx", "--no-second-opinion")
    assert (status, "values inconclusive 1 tensor" in out, "folded" in out) == (4, True, True)
    run = Copying.run
    monkeypatch.setattr(Copying, "run", lambda *x, **named: {"y": -run(*x, **named)["y"]})
    assert check(tmp_path / "m.onnx").status == 1


@pytest.mark.parametrize(("last", "status"), [("Neg", 4), ("ReduceSum", 0)])
def test_empty_tensors_alone_are_inconclusive(check, twinfer_command, tmp_path, last, status):
    path, x = tmp_path / "m.onnx", np.zeros((0, 3), "float32")
    nodes = [make_node("Relu", ["x"], ["r"]), make_node(last, ["r"], ["y"])]
    onnx.save(make_model(nodes, {"x": x.shape}, ["y"]), path)
    np.savez(tmp_path / "dump.npz", x=x, y=x if last == "Neg" else x.sum(keepdims=True))
    assert check(path, "--no-second-opinion").status == status
    assert twinfer_command("compare", path, tmp_path / "dump.npz").status == status


def test_a_dump_of_an_empty_list_needs_the_tensors_before_it(twinfer_command, tmp_path):
    nodes = [make_node("Sigmoid", ["x"], ["s"]), make_node("Greater", ["s", "c"], ["g"])]
    nodes.append(make_node("NonZero", ["g"], ["y"]))
    path, dump = tmp_path / "m.onnx", {"x": NOISE, "y": np.zeros((4, 0), "int64")}
    onnx.save(make_model(nodes, {"x": SHAPE}, ["y"], {"c": np.float32(0.9)}), path)
    np.savez(tmp_path / "dump.npz", **dump)
    status, out, _ = twinfer_command("compare", path, tmp_path / "dump.npz")
    assert (status, "every result is empty" in out) == (4, True)
    np.savez(tmp_path / "dump.npz", **dump, s=1 / (1 + np.exp(-NOISE)))
    assert twinfer_command("compare", path, tmp_path / "dump.npz").status == 0
