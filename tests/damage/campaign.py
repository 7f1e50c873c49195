"""Tries damaged files in a child process, under a cap on its memory and time."""

import multiprocessing
import resource
import signal
import tempfile
import traceback
from pathlib import Path

import numpy as np

import twinfer
from damage.mutations import damaged
from damage.seeds import WEIGHTS, WEIGHTS_FILE
from twinfer.compiler.pipeline import make_plan
from twinfer.importers.translation import UNFORESEEN

MEMORY, SECONDS = 2 * 10**9, 10
"""For each file: the address space of the whole process, and processor time."""
FAILED = "FAILED"
_STALLED_SECONDS = 120
_COMPILED_EVERY = 199


def outcomes(numbers, attempt=None):
    """Each number with its outcome: "ran", the name of a `TwinferError`, or FAILED and why."""
    waiting = list(numbers)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, WEIGHTS_FILE).write_bytes(WEIGHTS)
        while waiting:
            ours, theirs = context.Pipe(duplex=False)
            arguments = waiting, folder, theirs, attempt or load_and_run
            worker = context.Process(target=_work, args=arguments, daemon=True)
            worker.start()
            theirs.close()
            try:
                while waiting and ours.poll(_STALLED_SECONDS):
                    outcome = ours.recv()
                    yield waiting.pop(0), outcome
                death = "it stalled"
            except EOFError:
                worker.join()
                death = f"it ended with status {worker.exitcode}"
                if worker.exitcode == -signal.SIGPROF:
                    death = "it ran out of time"
            finally:
                worker.kill()
                worker.join()
            if waiting:
                yield waiting.pop(0), f"{FAILED}: {death}"


def _work(numbers, folder, pipe, attempt):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    for number in numbers:
        form, content = damaged(number)
        path = Path(folder, f"damaged.{form}")
        path.write_bytes(content)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        pipe.send(_outcome(attempt, path, number))


def _outcome(attempt, path, number):
    """A `TwinferError` that only wraps a stray exception does not name its cause, so it fails."""
    try:
        attempt(path, number)
    except Exception as error:
        stray = error if not isinstance(error, twinfer.TwinferError) else error.__cause__
        if stray is not error and not isinstance(stray, UNFORESEEN):
            return type(error).__name__
        where = traceback.extract_tb(stray.__traceback__)
        last = next((x for x in reversed(where) if "site-packages" not in x.filename), where[-1])
        return f"{FAILED}: {Path(last.filename).name}:{last.lineno}: {stray!r:.200}"
    return "ran"


def _ones(types):
    return {name: np.broadcast_to(np.ones((), x.dtype), x.shape) for name, x in types.items()}


def load_and_run(path, number):
    """Runs on the reference, then plans and writes kernels for one kind of OpenCL device."""
    network = twinfer.read_model(path, inputs=_ones)
    inputs = _ones({name: network.types[name] for name in network.inputs})
    twinfer.load(path, "reference").run(inputs)
    backend = twinfer.backend("opencl", device=("cpu", "emulated")[number // 2 % 2])
    if number % _COMPILED_EVERY == 0:
        twinfer.load(network, backend).run(inputs)
        return
    for step in make_plan(twinfer.optimize(network, [backend]), builds=False).steps:
        if step.group:
            backend.write_code(step.group)
