"""Where the commands' output goes, and what a failure there does to the exit status."""

import json
import os
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import twinfer
from support import reference_faults as faults
from support.command_line import save_model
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


def test_a_failed_check_leaves_no_earlier_verdict(twinfer_command, model_file, tmp_path):
    report, other = tmp_path / "report", tmp_path / "other"
    other.write_text("not a report")
    assert twinfer_command("check", model_file, *ON_REFERENCE, "--json", report).status == 0
    for path in report, other:
        assert twinfer_command("check", tmp_path / "missing.onnx", "--json", path).status == 2
    assert (report.exists(), other.exists()) == (False, True)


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
