"""Commands on a TFLite file with two signatures."""

import json

import numpy as np
import pytest

from support.tflite_models import with_signatures


@pytest.fixture
def model(tmp_path):
    (tmp_path / "m.tflite").write_bytes(with_signatures(decode="NEG", serving_default="ABS"))
    return tmp_path / "m.tflite"


@pytest.mark.parametrize(
    ("words", "key", "other"),
    [((), "serving_default", "decode"), (("--signature", "decode"), "decode", "serving_default")],
)
def test_check_names_what_ran_and_what_did_not(twinfer_command, model, tmp_path, words, key, other):
    files = "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
    status, out, _ = twinfer_command(
        "check", model, "--backend", "reference", "--in-process", *words, *files
    )
    assert (status, f"signature '{key}'; left out: '{other}'" in out) == (0, True)
    assert "left out" in (tmp_path / "r.html").read_text()
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["signature"], report["signatures_left_out"]) == (key, [other])
    assert list(report["drift"]) == [f"{key}_y:0"]


def test_run_takes_a_signature_and_its_names(echo, model, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([1, -2, 3]))
    outputs = echo(model, "--signature", "decode", "--input", f"x={tmp_path / 'x.npy'}")
    assert outputs["decode_y:0"].tolist() == [-1, 2, -3]


@pytest.mark.parametrize("command", ["check", "run", "plan", "reduce", "bench"])
def test_an_unknown_signature_is_refused_with_those_that_exist(twinfer_command, model, command):
    status, _, err = twinfer_command(command, model, "--backend", "reference", "--signature", "a")
    assert (status, "it has 'decode', 'serving_default'" in err) == (2, True)
