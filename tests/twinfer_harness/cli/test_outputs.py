"""Where the commands' output goes, and what a failure there does to the exit status."""

import json
import os
import resource
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import twinfer
from support import reference_faults as faults
from support.command_line import echo_model, save_model
from twinfer_harness.cli import app
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.system.files import write_text

ON_REFERENCE = "--backend", "reference", "--in-process"


def check(model, stdout, *arguments):
    command = [sys.executable, "-m", "twinfer_harness", "check", model, *ON_REFERENCE, *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)


def test_a_reader_that_leaves_early_changes_no_verdict(model_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = check(model_file, pipe, "--json", tmp_path / "r", "--junit", "/dev/stdout")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert json.loads((tmp_path / "r").read_text())["verdict"] == "agree"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_no_disagreement(model_file):
    with open("/dev/full", "wb") as full:
        ended = check(model_file, full)
    assert ended.returncode == 2
    assert ended.stderr == "twinfer: cannot write the output: No space left on device\n"


def test_a_report_on_stdout_keeps_the_rest_of_the_log(model_file, tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open("ab") as stream:
        assert check(model_file, stream, "--json", "/dev/stdout").returncode == 0
    text = log.read_text()
    assert text.startswith("earlier\nagree")
    assert json.loads(text[text.index("{") :])["verdict"] == "agree"


def test_a_dash_is_stdout_and_nothing_else_goes_there(model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ended = check(model_file, subprocess.PIPE, "--json", "-")
    assert (json.loads(ended.stdout)["verdict"], ended.stderr[:6]) == ("agree", "agree:")
    assert list(tmp_path.iterdir()) == [model_file]


def test_a_write_that_fails_halfway_keeps_the_old_file(tmp_path):
    (path := tmp_path / "report").write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(twinfer.ArgumentError, match="File too large"):
            write_text(path, "new" * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_link_and_a_mode_are_kept(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    write_text(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--json", "dangling"], "its folder does not exist"),
        (["--junit", "loop"], "symbolic links"),
        (["--html", "."], "it is a folder"),
        (["--html", "x" * 300], "too long"),
        (["--json", "r", "--junit", "./r"], "two options name it"),
        (["--json", "-", "--html", "-"], "two options name it"),
    ],
)
def test_a_bad_destination_is_refused_first(twinfer_command, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    Path("dangling").symlink_to("no/such/folder")
    Path("loop").symlink_to("loop")
    status, _, err = twinfer_command("check", "never read.onnx", *words)
    assert (status, "cannot write" in err, cause in err) == (2, True, True), err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_one_lost_report_costs_no_other(twinfer_command, model_file, tmp_path):
    reports = "--json", "/dev/full", "--junit", tmp_path / "r.xml"
    with faults.last_channel_lost():
        status, _, err = twinfer_command("check", model_file, *ON_REFERENCE, *reports)
    assert (status, "No space left" in err) == (1, True)
    assert "<failure" in (tmp_path / "r.xml").read_text()


@pytest.mark.parametrize(
    "words", [("check", "--json"), ("check", "--html"), ("run", "--output"), ("reduce", "--output")]
)
def test_no_output_replaces_the_model(twinfer_command, tmp_path, words):
    model = save_model(tmp_path / "m.onnx")
    before = model.read_bytes()
    status, _, err = twinfer_command(*words, model, model)
    assert (status, model.read_bytes()) == (2, before)
    assert "reads it" in err


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a model whose weights lie beside it and a folder of inputs."""
    monkeypatch.chdir(tmp_path)
    model = onnx.load(save_model(Path("whole.onnx")))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    Path("in").mkdir()
    np.save("in/x.npy", np.ones((1, 3, 6, 5), "float32"))
    Path("link.npy").symlink_to("in/x.npy")
    os.link("in/x.npy", "twin.npy")
    Path("baseline.json").write_text('{"format_version": 1, "models": {"verdict": {}}}')
    for name in "a.csv", "b.csv":
        Path(name).write_text("id,lower,upper,size\na,0,1,4\n")
    Path("test_mine.py").write_text("def test_mine(): ...")
    Path("index.html").write_text("<!DOCTYPE html><title>Home</title>")
    Path("new.arrays.npz").write_text("no arrays")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run m.onnx --output m.data", "reads it"),
        ("run m.onnx --input in --output in/x.npy", "reads it"),
        ("run m.onnx --input x=in --output link.npy", "reads it"),
        ("run m.onnx --input in --output twin.npy", "reads it"),
        ("check whole.onnx m.onnx --junit m.data", "reads it"),
        ("compare m.onnx in --json in/x.npy", "reads it"),
        ("reduce m.onnx --output m.data", "reads it"),
        ("plan a.csv --output a.csv", "reads it"),
        ("check --html whole.onnx m.onnx", "is not an HTML report"),
        ("check m.onnx --html index.html", "is not an HTML report"),
        ("check m.onnx --json baseline.json", "is not a JSON report"),
        ("check m.onnx --junit baseline.json", "is not a JUnit report"),
        ("compare m.onnx in --json baseline.json", "is not a JSON report"),
        ("run m.onnx --output whole.onnx", "is not a .npz"),
        ("reduce m.onnx --output test_mine.py", "is not a test that"),
        ("reduce m.onnx --output new.py", "is not a .npz"),
        ("plan --output a.csv b.csv", "is not a table of buffers with offsets"),
        ("run m.onnx --output y.raw", "writes a .npz or a .npy"),
    ],
)
def test_no_file_is_lost(twinfer_command, folder, words, cause):
    before = contents(folder)
    status, _, err = twinfer_command(*words.split())
    assert (status, cause in err) == (2, True), err
    assert contents(folder) == before


@pytest.mark.parametrize(
    "words",
    [
        "run m.onnx --backend reference --output y.npz",
        "run m.onnx --backend reference --output y.npy",
        "check m.onnx --backend reference --in-process --json j --junit x --html h",
        "plan a.csv --output placed.csv",
    ],
)
def test_a_command_replaces_what_it_wrote_and_an_empty_file(twinfer_command, folder, words):
    (last := Path(words.split()[-1])).touch()
    assert [twinfer_command(*words.split()).status for _ in range(2)] == [0, 0]
    assert last.read_bytes()


def test_a_npy_holds_the_one_output(twinfer_command, folder):
    run = partial(twinfer_command, "run", "--backend", "reference", "--output")
    assert [run(name, "m.onnx").status for name in ("y.npy", "y.npz")] == [0, 0]
    with np.load("y.npz") as outputs:
        assert np.array_equal(np.load("y.npy"), outputs["third.out"])
    status, _, err = run("two.npy", echo_model(a=[2], b=[3]))
    assert (status, "holds one array" in err, Path("two.npy").exists()) == (2, True, False)


REPORTS = "--json", "r.json", "--junit=r.xml", "--html", "r.html"


@pytest.mark.parametrize(
    "mistake", ["--baseline a.csv", "--seed -1", "--sead 1", "--save-baseline no/b", "--seed"]
)
def test_a_refused_run_leaves_no_earlier_report(twinfer_command, folder, mistake):
    before, words = contents(folder), ("check", "m.onnx", *ON_REFERENCE, *REPORTS)
    assert twinfer_command(*words).status == 0
    assert twinfer_command(*words, *mistake.split()).status == 2
    assert contents(folder) == before


def test_a_run_that_is_interrupted_as_it_starts_leaves_no_earlier_report(twinfer_command, folder):
    before, words = contents(folder), ("check", "m.onnx", *ON_REFERENCE, *REPORTS)
    assert twinfer_command(*words).status == 0
    with mock.patch.object(app, "dispatch", partial(signal.raise_signal, signal.SIGINT)):
        assert twinfer_command(*words).status == 130
    assert contents(folder) == before


@pytest.mark.parametrize(
    "words",
    [
        "check m.onnx --json a --json=b",
        "check m.onnx --bisect --no-bisect",
        "run m.onnx --seed 1 --seed 2",
        "compare m.onnx in --rounding any --rounding exact",
        "plan a.csv --output c.csv --output d.csv",
        "fuzz --cases 1 --device cpu --device abacus",
    ],
)
def test_a_repeated_option_is_refused(twinfer_command, folder, words):
    status, _, err = twinfer_command(*words.split())
    assert (status, "is given 2 times" in err) == (2, True), err


KILLED_AS_IT_WRITES = """
import os, pathlib
from twinfer_harness.system.files import write_text

os.fsync = lambda _: os.kill(os.getpid(), 9)
write_text(pathlib.Path("report"), "new")
"""


@pytest.mark.full
def test_the_next_write_removes_what_a_kill_left(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_AS_IT_WRITES], cwd=tmp_path, check=False)
    assert [path.suffix for path in tmp_path.iterdir()] == [".part"]
    write_text(tmp_path / "other", "new")
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_shape_beyond_memory_is_bad_input(twinfer_command, tmp_path, monkeypatch, command):
    model = save_model(tmp_path / "open.onnx", batch="N")
    lifted = "max_tensor_bytes=1e18,max_total_bytes=1e18"
    for limits, words in ("", "max_tensor_bytes"), (lifted, "more memory"):
        monkeypatch.setenv("TWINFER_LIMITS", limits)
        status, _, err = twinfer_command(command, model, "--shape", f"x={10**13},3,6,5")
        assert (status, words in err) == (2, True), err


def test_a_child_that_lacks_memory_does_not_blame_the_device(model_file):
    job = Job(twinfer.read_model(model_file), context=partial(bytearray, 10**18))
    with Checker() as checker, pytest.raises(twinfer.ArgumentError, match="more memory"):
        checker.run(job)
