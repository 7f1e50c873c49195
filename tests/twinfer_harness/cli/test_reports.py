"""Baselines, JUnit and HTML."""

import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from support import reference_faults as faults
from support.command_line import save_model

NAMES = ("<script>document.title='run'</script>", "a&b\x01]]>", "third")


@pytest.fixture
def check(twinfer_command):
    return lambda *words: twinfer_command("check", *words, "--backend", "reference", "--in-process")


@pytest.fixture
def baseline(check, model_file, tmp_path):
    assert check(model_file, "--save-baseline", tmp_path / "baseline.json").status == 0
    return tmp_path / "baseline.json"


def test_a_baseline_accepts_the_same_and_keeps_other_entries(check, baseline, model_file):
    before = baseline.read_text()
    assert check(model_file, "--baseline", baseline, "--save-baseline", baseline).status == 0
    assert baseline.read_text() == before
    assert check(model_file, "--seed", 1, "--save-baseline", baseline).status == 0
    assert len(json.loads(baseline.read_text())["models"][model_file.name]) == 2


@pytest.mark.parametrize(
    ("key", "better", "words"),
    [("kernels", 2, "3 kernels, up from 2"), ("arena_bytes", 64, "2432 bytes, up from 64")],
)
def test_a_baseline_says_what_got_worse(key, better, words, check, baseline, model_file):
    content = json.loads(baseline.read_text())
    (entry,) = content["models"][model_file.name].values()
    entry[key] = better
    baseline.write_text(json.dumps(content))
    before, report, page = baseline.read_text(), *map(baseline.with_name, ("r.json", "r.html"))
    flags = "--baseline", baseline, "--save-baseline", baseline, "--json", report, "--html", page
    status, out, _ = check(model_file, *flags)
    assert (status, out.startswith("regressed: "), words in out) == (1, True, True)
    assert json.loads(report.read_text())["verdict"] == "disagree"
    assert ">regressed</b>" in page.read_text()
    assert baseline.read_text() == before


def test_a_damaged_entry_never_passes(check, baseline, model_file):
    sound = baseline.read_text()
    for damage, words in ('"kernel": 3', "lacks 'kernels'"), ('"kernels": "3"', "no number"):
        baseline.write_text(sound.replace('"kernels": 3', damage))
        status, _, err = check(model_file, "--baseline", baseline)
        assert (status, words in err) == (2, True)


def test_a_baseline_sees_error_grow_within_the_bound(check, baseline, model_file):
    with faults.at_twelve_channels(lambda workload, y: y * np.float32(1 + 2**-21)):
        assert check(model_file).status == 0
        status, out, _ = check(model_file, "--baseline", baseline)
    assert (status, "deviations in 'second.out', up from" in out) == (1, True)


def test_a_disagreement_is_not_saved(check, baseline, model_file):
    before = baseline.read_text()
    with faults.last_channel_lost():
        assert check(model_file, "--save-baseline", baseline).status == 1
    assert baseline.read_text() == before


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not a baseline"),
        ("[]", "not a baseline"),
        ('{"format_version": 1, "models": {"m": {"kernels": NaN}}}', "not a baseline"),
        ('{"format_version": 2, "models": {}}', "newer twinfer"),
    ],
)
@pytest.mark.parametrize("flag", ["--baseline", "--save-baseline"])
def test_a_foreign_baseline_is_refused_and_kept(flag, content, words, check, model_file, tmp_path):
    (tmp_path / "b").write_text(content)
    status, _, err = check(model_file, flag, tmp_path / "b")
    assert (status, words in err, (tmp_path / "b").read_text()) == (2, True, content)


def test_a_missing_entry_never_passes(check, baseline, model_file):
    status, _, err = check(model_file, "--seed", 5, "--baseline", baseline)
    assert (status, "no entry" in err) == (2, True)
    with faults.last_channel_lost():
        assert check(model_file, "--seed", 5, "--baseline", baseline).status == 1


def test_two_models_of_one_name_cannot_share_an_entry(check, baseline, model_file, tmp_path):
    (tmp_path / "other").mkdir()
    namesake = save_model(tmp_path / "other" / model_file.name)
    status, _, err = check(model_file, namesake, "--save-baseline", baseline)
    assert (status, "several are called" in err) == (2, True)


def test_the_terminal_names_the_pattern_and_warns_of_half_overflow(check, model_file, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.full((1, 3, 6, 5), 1e6, "float32"))
    assert "overflows half precision" in check(model_file, "--input", tmp_path / "in.npz").out
    with faults.last_channel_lost():
        out = check(model_file).out
    assert "last channel" in out
    assert "none of the switches" in out


def test_an_output_of_nothing_but_nan_gets_a_warning(check, model_file, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.full((1, 3, 6, 5), np.nan, "float32"))
    assert "'third.out' is all NaN" in check(model_file, "--input", tmp_path / "in.npz").out


def test_junit(check, tmp_path):
    model = save_model(tmp_path / "m.onnx", names=NAMES)
    with faults.last_channel_lost():
        assert check(model, tmp_path / "none.onnx", "--junit", tmp_path / "r.xml").status == 1
    root = ElementTree.parse(tmp_path / "r.xml").getroot()
    assert [root.get(count) for count in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert "a&b\\x01]]>.out" in root.find("*/testcase[@name='value']/failure").text


@pytest.mark.full
def test_html_in_a_browser(check, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    model = save_model(tmp_path / "m.onnx", names=NAMES)
    with faults.last_channel_lost():
        assert check(model, tmp_path / "none.onnx", "--html", tmp_path / "r.html").status == 1
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/p"]
    page = subprocess.run(
        [*command, (tmp_path / "r.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>twinfer check</title>" in page
    assert "<script" not in page
    assert "&lt;script&gt;document.title" in page
    for chart in "errors", "heat", "memory", "states":
        assert page.split(f'<svg class="{chart}"')[1].split("</svg>")[0].count("<rect") > 3
    assert page.count("<details>") == 3
    assert "not checked" in page
    assert "http" not in page.replace("http-equiv", "")
