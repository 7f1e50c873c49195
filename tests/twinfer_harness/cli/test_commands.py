"""The commands, as a user types them."""

import csv
import json
from importlib.metadata import version

import numpy as np
import onnx
import onnxruntime
import pytest

from support.command_line import save_model
from twinfer_harness.cli.app import COMMANDS

X = np.random.default_rng(1).standard_normal((2, 3, 6, 5)).astype("float32")


def test_help_lists_the_commands_and_version_is_the_packages(twinfer_command):
    assert set(COMMANDS) <= set(twinfer_command("--help").out.split())
    assert twinfer_command("--version") == (0, f"twinfer {version('twinfer')}\n", "")


def test_devices_lists_a_working_default(twinfer_command):
    status, out, _ = twinfer_command("devices")
    assert status == 0
    assert "works" in out
    assert "Default: 0" in out


def test_run_takes_open_dimensions_from_its_input(twinfer_command, tmp_path, main_device):
    model = save_model(tmp_path / "open.onnx", batch="N")
    np.savez(tmp_path / "in.npz", x=np.asfortranarray(X).astype(">f4"))
    files = "--input", tmp_path / "in.npz", "--output", tmp_path / "results"
    assert twinfer_command("run", model, *files, "--device", main_device).status == 0
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": X})
    with np.load(tmp_path / "results") as results:
        np.testing.assert_allclose(results["third.out"], expected, atol=1e-4)


def test_check_reports_agreement(twinfer_command, model_file, tmp_path, device):
    status, out, err = twinfer_command(
        "check", model_file, "--device", device, "--json", tmp_path / "r"
    )
    assert (status, err) == (0, "")
    labels = [line.split()[0] for line in out.splitlines()]
    assert labels == ["agree:", "values", "states", "plans", "runs", "second"]
    report = json.loads((tmp_path / "r").read_text())
    assert (report["format_version"], report["verdict"], report["findings"]) == (1, "agree", [])
    assert [t["tensor"] for t in report["tensors"]] == [
        "x",
        "first.out",
        "second.out",
        *["third.out"] * 2,
    ]


def test_check_goes_on_after_a_bad_model(twinfer_command, model_file, tmp_path):
    arguments = (
        tmp_path / "none.onnx",
        model_file,
        "--backend",
        "reference",
        "--json",
        tmp_path / "r",
    )
    status, out, err = twinfer_command("check", *arguments)
    assert (status, out.startswith("agree"), "no such file" in err) == (2, True, True)
    bad, good = json.loads((tmp_path / "r").read_text())
    assert (bad["verdict"], "no such file" in bad["error"]) == ("inconclusive", True)
    assert (good["verdict"], good["model"]) == ("agree", str(model_file))


def test_plan_shows_steps_and_strategies(twinfer_command, model_file):
    status, out, _ = twinfer_command("plan", model_file, "--backend", "reference")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert [row[1] for row in rows[1:5]] == ["0-1", "1-2", "2-3", "3-4"]
    assert rows[-2] == ["SearchStrategy", "(used)", "1", "2432", "1.000"]


def test_plan_writes_offsets_back(twinfer_command, tmp_path):
    (tmp_path / "B.CSV").write_text("id;lower;upper;size\na;0;2;4\nb;1;3;4\nc;2;4;4\n")
    assert twinfer_command("plan", tmp_path / "B.CSV", "--output", tmp_path / "out.csv").status == 0
    with (tmp_path / "out.csv").open() as stream:
        a, b, c = (int(row["offset"]) for row in csv.DictReader(stream, delimiter=";"))
    assert a == c == 4 - b
    assert twinfer_command("plan", tmp_path / "B.CSV").out.split()[:5] == [
        "id",
        "lower",
        "upper",
        "size",
        "offset",
    ]


@pytest.mark.full
def test_bench_times_the_twin_the_reference_and_the_peer(twinfer_command, model_file, main_device):
    status, out, _ = twinfer_command("bench", model_file, "--rounds", 1, "--device", main_device)
    *times, drift, _, _ = out.splitlines()[2].removeprefix(str(model_file)).split()
    assert (status, len(times), "ONNX Runtime" in out) == (0, 5, True)
    assert float(drift) < 1e-5


def test_names_stay_text(twinfer_command, tmp_path, main_device):
    names = ("[red]a[/b]", "*/ \x1b[2J\n#error", "é\\")
    model = save_model(tmp_path / "[bold].onnx", names=names)
    assert twinfer_command("check", model, "--device", main_device).status == 0
    out = twinfer_command("plan", model, "--device", main_device).out
    assert "[red]a[/b].out" in out
    assert "*/ \\x1b[2J\\n#error.out" in out


@pytest.mark.parametrize("command", ["run", "check", "plan", "bench"])
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("missing", "no such file"),
        ("truncated", "ONNX"),
        ("foreign", "ONNX"),
        ("open", "--shape x=N,3,6,5"),
        ("unsupported", "Multinomial"),
    ],
)
def test_a_bad_model_is_exit_2(command, fault, complaint, twinfer_command, model_file):
    if fault == "missing":
        model_file.unlink()
    elif fault == "truncated":
        model_file.write_bytes(model_file.read_bytes()[:2000])
    elif fault == "foreign":
        model_file.write_text("<html>Not found</html>")
    elif fault == "open":
        save_model(model_file, batch="N")
    else:
        model = onnx.load(model_file)
        model.graph.node[0].op_type, model.graph.node[2].op_type = "Multinomial", "Det"
        onnx.save(model, model_file)
    status, out, err = twinfer_command(command, model_file)
    assert (status, out) == (2, "")
    assert complaint in err
    assert ("Det:" in err) == (fault == "unsupported")


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"y": X[:1]}, "'y'"),
        ({}, "'x' is missing"),
        ({"x": X}, "[2, 3, 6, 5]"),
        ({"x": X[:1].astype("int32")}, "int32"),
        ({"x": np.array([{}])}, "not a .npz file of arrays"),
    ],
)
def test_a_bad_input_is_exit_2(arrays, complaint, twinfer_command, model_file, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    files = "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"
    status, _, err = twinfer_command("run", model_file, *files)
    assert (status, complaint in err, len(err.splitlines())) == (2, True, 1)
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        (("--shape", "x=1,three"), 2, "whole numbers"),
        (("--shape", "x=1,3,6,5", "--shape", "x=2,3,6,5"), 2, "two shapes"),
        (("--backend", "cuda"), 2, "installed: opencl, reference"),
        (("--json", "no/such/folder/r.json"), 2, "folder does not exist"),
        (("--input", "none.npz"), 2, "cannot read none.npz"),
        (("--device", "abacus"), 3, "no device matches 'abacus'"),
    ],
)
def test_a_bad_option(arguments, status, complaint, twinfer_command, model_file):
    outcome = twinfer_command("check", model_file, *arguments)
    assert (outcome.status, complaint in outcome.err) == (status, True)
