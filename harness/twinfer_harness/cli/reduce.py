"""`twinfer reduce`."""

import itertools
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from twinfer.errors import ArgumentError
from twinfer_harness.cli import options
from twinfer_harness.cli.outputs import require_destinations
from twinfer_harness.cli.terminal import Exit, progress, say
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import STEP_SECONDS, Checker, InProcess, Job
from twinfer_harness.search.reduce.script import ARRAYS_SUFFIX, write_test
from twinfer_harness.search.reduce.search import Reducer
from twinfer_harness.system.destinations import NPZ, REDUCED_TEST, STDOUT
from twinfer_harness.verdict import Verdict


def reduce(
    model: options.ModelArgument,
    output: Annotated[
        Path | None,
        typer.Option(help="The pytest file to write.", show_default="a new test_reduced*.py"),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Start no attempt after this long.")
    ] = 120.0,
    backend: options.BackendOption = None,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    input_files: options.InputOption = None,
    image: options.ImageOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    timeout: options.TimeoutOption = STEP_SECONDS,
    in_process: options.InProcessOption = False,
) -> None:
    """Shrink a failing model's nodes and shapes, and write what is left as a pytest file."""
    output = output or _unused_path()
    if output == STDOUT or not output.name:
        raise ArgumentError(f"--output is a file for pytest to run, which {output} is not")
    paths = {REDUCED_TEST: output, NPZ: output.with_suffix(ARRAYS_SUFFIX)}
    require_destinations(paths, [model], input_files)
    backends = options.backend_names(backend)
    template = Job(trivial_network(), backends, device, None, seed, precision)
    with InProcess() if in_process else Checker(timeout) as checker:
        with progress(f"Checking {model}"):
            job = options.job_for(template, checker, model, shape, input_files, image, signature)
            reducer = Reducer(job, checker.run)
        if reducer.verdict is not Verdict.DISAGREE:
            subject = f"{model} on {' and '.join(backends)}"
            say(f"{reducer.verdict.value}: {subject} shows no fault; nothing to reduce")
            raise typer.Exit(Exit[reducer.verdict.name])
        say(f"disagree: {model}, {reducer.case}", "bold red")
        say(f"  fault:  {reducer.symptom}")
        ending = _search(reducer, seconds)
    written = write_test(output, reducer.case, job, reducer.symptom)
    say(f"Reduced to {reducer.case} ({ending})", "bold")
    say(f"  fault:  {reducer.symptom}")
    say(f"  wrote:  {' and '.join(map(str, written))}")
    say(f"  again:  {shlex.join(['pytest', str(output)])}")
    raise typer.Exit(Exit.DISAGREE)


def _unused_path() -> Path:
    paths = (
        Path(f"test_reduced_{n}.py" if n > 1 else "test_reduced.py") for n in itertools.count(1)
    )
    return next(path for path in paths if not path.exists())


def _search(reducer: Reducer, seconds: float) -> str:
    """How it ended. An interrupt keeps the smallest case so far."""
    start = time.monotonic()
    with progress("Reducing") as update:

        def on_attempt(has_shrunk: bool) -> None:
            if has_shrunk:
                say(f"  attempt {reducer.attempts}: {reducer.case}", stderr=True)
            update(int(time.monotonic() - start), int(seconds) + 1)

        try:
            is_done = reducer.reduce(seconds, on_attempt)
            why = "" if is_done else "; out of time, so more --seconds may shrink it further"
        except KeyboardInterrupt:
            why = "; interrupted"
    return f"{reducer.attempts} attempts in {time.monotonic() - start:.0f} s{why}"
