"""`twinfer check`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from twinfer.errors import TwinferError
from twinfer_harness import report
from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import Exit, complain, most_pressing, progress, say
from twinfer_harness.files import require_writable, write_text
from twinfer_harness.isolation import STEP_SECONDS, Checker, Job
from twinfer_harness.verdict import Verdict

_STYLES = {Verdict.AGREE: "green", Verdict.DISAGREE: "red", Verdict.INCONCLUSIVE: "yellow"}


def check(
    models: options.ModelsArgument,
    backend: options.BackendOption = "opencl",
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    input_file: options.InputOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="The report; for several models, a list of them.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="The seconds after which a step counts as hung.")
    ] = STEP_SECONDS,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Use no child process, as for a debugger.")
    ] = False,
) -> None:
    """Diff a backend against the reference: values, map states and the memory plan."""
    require_writable(json_file)
    flags = [("--backend", backend), ("--device", device), ("--input", input_file)]
    flags += [("--seed", str(seed)), *(("--shape", spec) for spec in shape or ())]
    flags += [("--precision", precision)] * (precision is not options.Precision.FLOAT32)
    words = [str(word) for flag in flags if flag[1] is not None for word in flag]
    reports, statuses = [], []
    with Checker(timeout) as checker:
        for model in models:
            try:
                with progress(f"Checking {model}") as update:
                    network, inputs = options.model_and_inputs(model, shape, input_file, seed)
                    job = Job(network, backend, device, inputs, seed, precision)
                    result = job.run() if in_process else checker.run(job, update)
            except TwinferError as error:
                statuses.append(complain(error))
                continue
            lines = report.as_lines(result, model, shlex.join(["twinfer", "check", model, *words]))
            say(next(lines), f"bold {_STYLES[result.verdict]}")
            for line in lines:
                say(line)
            reports.append(report.as_json(result, model))
            statuses.append(Exit[result.verdict.name])
    if json_file and reports:
        content = reports if len(models) > 1 else reports[0]
        write_text(json_file, json.dumps(content, indent=2, allow_nan=False) + "\n")
    raise typer.Exit(most_pressing(statuses))
