"""Ctrl-C, which a terminal sends to the command and to all of its children."""

import os
import signal
import subprocess
import sys
import time

import pytest

WITH_AN_INTERRUPTED_IMPORT = """
import signal, sys

class Interrupting:
    def find_spec(self, name, *_):
        if name == "numpy":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("as an extension module does")

sys.meta_path.insert(0, Interrupting())
import runpy
runpy.run_module(sys.argv.pop(), run_name="__main__")
"""


def start(*words):
    return subprocess.Popen(
        [sys.executable, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("module", ["twinfer_harness", "twinfer_harness.conformance"])
def test_during_imports(module):
    with start("-c", WITH_AN_INTERRUPTED_IMPORT, module) as command:
        assert (command.communicate()[0], command.returncode) == ("", 130)


WITH_A_SLEEPING_CHILD = """
from support.dying import hang_with_the_interpreters_lock
from twinfer_harness.system.children import Child

try:
    with Child() as child:
        child.call(hang_with_the_interpreters_lock)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_a_busy_child_ends_with_its_parent(send):
    """The output ends only when the child has gone too."""
    with start("-W", "ignore", "-c", WITH_A_SLEEPING_CHILD) as command:
        command.stdout.readline()
        send(command.pid, signal.SIGINT if send is os.killpg else signal.SIGKILL)
        assert "Traceback" not in command.communicate(timeout=20)[0]


WITH_A_HUNG_TRIAL = """
from support.dying import hang_with_the_interpreters_lock
from twinfer_harness.cli import main
from twinfer_harness.search import tune

tune._try = hang_with_the_interpreters_lock
main()
"""


@pytest.mark.full
def test_killing_tune_leaves_no_worker(model_file, tmp_path, monkeypatch):
    monkeypatch.setenv("TWINFER_TUNING", str(tmp_path))
    words = "tune", model_file, "--device", "emulated", "--jobs", 1
    with start("-W", "ignore", "-c", WITH_A_HUNG_TRIAL, *words) as command:
        assert command.stdout.readline() == "hanging\n"
        command.kill()
        assert "Traceback" not in command.communicate(timeout=20)[0]


@pytest.mark.full
@pytest.mark.parametrize("seconds", [0, 0.2, 0.6])
@pytest.mark.parametrize("words", ["check MODEL", "fuzz --jobs 2", "bench MODEL", "devices"])
def test_at_any_time(words, seconds, model_file):
    code = "from twinfer_harness.cli import main; print(flush=True); main()"
    arguments = [model_file if word == "MODEL" else word for word in words.split()]
    with start("-c", code, *arguments) as command:
        command.stdout.readline()
        time.sleep(0.05 + seconds)
        os.killpg(command.pid, signal.SIGINT)
        assert "Traceback" not in command.communicate(timeout=60)[0]
    assert command.returncode in (0, 130, -signal.SIGINT)


@pytest.mark.full
def test_while_the_conformance_run_starts_its_children():
    with start("-m", "twinfer_harness.conformance", "--jobs", 2, "--backend", "reference") as run:
        run.stdout.readline()
        time.sleep(0.3)
        os.killpg(run.pid, signal.SIGINT)
        assert "Traceback" not in run.communicate(timeout=60)[0]
