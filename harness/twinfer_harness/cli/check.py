"""`twinfer check`."""

import json
import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from twinfer.errors import TwinferError
from twinfer_harness import report
from twinfer_harness.baseline import Baseline
from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import Exit, complain, most_pressing, progress, say_report
from twinfer_harness.cures import find_cures
from twinfer_harness.files import require_writable, withdraw_report, write_text
from twinfer_harness.isolation import STEP_SECONDS, Checker, Job
from twinfer_harness.junit import as_junit
from twinfer_harness.result import Result
from twinfer_harness.verdict import Verdict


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
    junit: Annotated[Path | None, typer.Option(help="The report as JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(help="The report as one offline page.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Exit 1 if anything is worse than in this file.")
    ] = None,
    save_baseline: Annotated[
        Path | None, typer.Option(help="Add the models that agree to this file.")
    ] = None,
    bisect: Annotated[bool, typer.Option(help="Find the switches that cure a fault.")] = True,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="The seconds after which a step counts as hung.")
    ] = STEP_SECONDS,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="Use no child process, as for a debugger.")
    ] = False,
) -> None:
    """Diff a backend against the reference: values, map states and the memory plan."""
    for path in json_file, junit, html:
        require_writable(path, *models, input_file, baseline)
    require_writable(save_baseline)
    withdraw_report(json_file)
    old = baseline and Baseline(baseline, must_exist=True)
    new = save_baseline and Baseline(save_baseline, must_exist=False)
    flags = [("--backend", backend), ("--device", device), ("--input", input_file)]
    flags += [("--seed", str(seed)), *(("--shape", spec) for spec in shape or ())]
    flags += [("--precision", precision)] * (precision is not options.Precision.FLOAT32)
    words = [str(word) for flag in flags if flag[1] is not None for word in flag]
    outcomes: list[tuple[str, Result | TwinferError]] = []
    statuses = []
    checker = Checker(timeout)
    with nullcontext() if in_process else checker:
        for model in models:
            try:
                with progress(f"Checking {model}") as update:
                    network, inputs = options.model_and_inputs(model, shape, input_file, seed)
                    job = Job(
                        network, backend, device, inputs, seed, precision, with_code=bool(html)
                    )
                    run = Job.run if in_process else partial(checker.run, progress=update)
                    result = _diagnosed(job, run) if bisect else run(job)
                if old:
                    result = old.compared(model, job, result)
            except TwinferError as error:
                outcomes.append((model, error))
                statuses.append(complain(error))
                continue
            _show(result, model, shlex.join(["twinfer", "check", model, *words]))
            outcomes.append((model, result))
            statuses.append(Exit.DISAGREE if result.regressions else Exit[result.verdict.name])
            if new and result.verdict is Verdict.AGREE:
                new.record(model, job, result)
    _write_reports(outcomes, json_file, junit, html)
    if new:
        new.save()
    raise typer.Exit(most_pressing(statuses))


def _diagnosed(job: Job, run: Callable[[Job], Result]) -> Result:
    result = run(job)
    # Each try at a hang would take the whole timeout.
    if result.verdict is not Verdict.DISAGREE or result.has_hung:
        return result
    return replace(result, cures=find_cures(job, result.options, run))


def _show(result: Result, model: str, command: str) -> None:
    say_report(report.as_lines(result, model, command), result.verdict)


def _write_reports(
    outcomes: Sequence[tuple[str, Result | TwinferError]],
    json_file: Path | None,
    junit: Path | None,
    html: Path | None,
) -> None:
    reports = [report.as_json(x, model) for model, x in outcomes if isinstance(x, Result)]
    if json_file and reports:
        content = reports if len(outcomes) > 1 else reports[0]
        write_text(json_file, json.dumps(content, indent=2, allow_nan=False) + "\n")
    if junit:
        write_text(junit, as_junit(outcomes))
    if html:
        from twinfer_harness.html_report import as_html  # Jinja takes long to import.

        write_text(html, as_html(outcomes))
