"""Where the commands' output goes, and what a failure there does to the exit status."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import twinfer
from support.command_line import save_model
from twinfer_harness.isolation import Checker, Job

ON_REFERENCE = "--backend", "reference", "--in-process"


def check(model, stdout, *arguments):
    command = [sys.executable, "-m", "twinfer_harness", "check", model, *ON_REFERENCE, *arguments]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)


def test_a_reader_that_leaves_early_changes_no_verdict(model_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        ended = check(model_file, pipe, "--json", tmp_path / "r")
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


@pytest.mark.parametrize("words", [("check", "--json"), ("check", "--html"), ("run", "--output")])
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
def test_a_shape_beyond_memory_is_bad_input(twinfer_command, tmp_path, command):
    model = save_model(tmp_path / "open.onnx", batch="N")
    status, _, err = twinfer_command(command, model, "--shape", f"x={10**15},3,6,5")
    assert status == 2
    assert "more memory" in err


def test_a_child_that_lacks_memory_does_not_blame_the_device(model_file):
    job = Job(twinfer.read_model(model_file), context=partial(bytearray, 10**18))
    with Checker() as checker, pytest.raises(twinfer.ArgumentError, match="more memory"):
        checker.run(job)
