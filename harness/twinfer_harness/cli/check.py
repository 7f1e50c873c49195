"""`twinfer check`."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from twinfer.errors import ArgumentError, TwinferError
from twinfer_harness.cli import options, runtime_options
from twinfer_harness.cli.loaded import job_with_origin
from twinfer_harness.cli.outputs import destinations
from twinfer_harness.cli.terminal import (
    Exit,
    complain,
    most_pressing,
    progress,
    say_report,
)
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import STEP_SECONDS, Checker, InProcess, Job
from twinfer_harness.reports import report
from twinfer_harness.reports.baseline import Baseline, Setting
from twinfer_harness.reports.junit import as_junit
from twinfer_harness.results.result import Result
from twinfer_harness.runtimes.driver import Driver
from twinfer_harness.runtimes.files import open_file
from twinfer_harness.search.cures import find_cures
from twinfer_harness.search.runtimes.check import check_case
from twinfer_harness.search.runtimes.opinions import with_second_opinion
from twinfer_harness.system.destinations import HTML_REPORT, JSON_REPORT, JUNIT_REPORT, SELF_CHECKED
from twinfer_harness.system.files import write_text
from twinfer_harness.system.host import keep_freed_memory, too_large
from twinfer_harness.verdict import Verdict

Outcomes: TypeAlias = Sequence[tuple[str, Result | TwinferError]]


def check(
    models: options.ModelsArgument,
    backend: runtime_options.BackendOption = None,
    settings: runtime_options.SettingsOption = None,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    input_files: options.InputOption = None,
    image: options.ImageOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    arithmetic: runtime_options.ArithmeticOption = None,
    rounding: runtime_options.RoundingOption = None,
    follow_lengths: Annotated[
        bool,
        typer.Option(
            "--follow-lengths", help="Check the plan that model.run shares among many lengths."
        ),
    ] = False,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="The report, or a list of them. - is stdout.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(help="The report as JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(help="The report as one offline page.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="Exit 1 if anything is worse than in this file.")
    ] = None,
    save_baseline: Annotated[
        Path | None, typer.Option(help="Add the models that agree to this file.")
    ] = None,
    bisect: Annotated[
        bool, typer.Option(help="Find the switches that cure a fault, and a runtime's nodes.")
    ] = True,
    second_opinion: Annotated[
        bool, typer.Option(help="Ask the format's own runtime whether it reads the model alike.")
    ] = True,
    timeout: options.TimeoutOption = STEP_SECONDS,
    in_process: options.InProcessOption = False,
) -> None:
    """Diff a backend or another runtime against the reference: values, map states and plans."""
    keep_freed_memory()
    reports = {JSON_REPORT: json_file, JUNIT_REPORT: junit, HTML_REPORT: html}
    backends = options.backend_names(backend)
    template = Job(
        trivial_network(),
        backends,
        device,
        None,
        seed,
        precision,
        with_code=bool(html),
        arithmetic=arithmetic,
    )
    choice = runtime_options.chosen_runtime(
        backends, device, precision, settings, arithmetic, rounding
    )
    if choice and follow_lengths:
        raise ArgumentError("--follow-lengths is for twinfer's own backends")
    flags = [*(choice.flags if choice else options.as_flags(template)), "--seed", str(seed)]
    if timeout != STEP_SECONDS:
        flags += ["--timeout", f"{timeout:g}"]
    if signature:
        flags += ["--signature", signature]
    if follow_lengths:
        flags.append("--follow-lengths")
    for flag, specs in ("--shape", shape), ("--input", input_files), ("--image", image):
        flags += [word for spec in specs or () for word in (flag, spec)]
    checker = InProcess() if in_process else Checker(timeout)

    def on_runtime(model: str, choice: runtime_options.Choice) -> tuple[Result, Setting]:
        case = runtime_options.case_for(model, shape, input_files, seed, image, signature)
        result = check_case(choice.examiner(checker), case, bisect)
        shapes = {name: x.shape for name, x in case.inputs.items()}
        return result, Setting(shapes, seed, result.arithmetic, choice.runtime.options)

    def on_backend(model: str, update: Callable[[int, int], None]) -> tuple[Result, Setting]:
        read = partial(
            options.job_for, template, checker, model, shape, input_files, image, signature
        )
        has_shapes = bool(shape or input_files)
        job = job_with_origin(template, read, model, signature, follow_lengths, has_shapes)
        run = partial(checker.run, progress=update)
        result = _diagnosed(job, run) if bisect else run(job)
        if second_opinion and job.origin and result.verdict is not Verdict.DISAGREE:
            script = job.origin.script
            inputs = script.first if script else job.inputs or {}
            result = with_second_opinion(
                result, Driver(checker), open_file(model, signature), inputs
            )
        shapes = {name: job.network.types[name].shape for name in job.network.inputs}
        return result, Setting(shapes, seed, arithmetic or precision)

    def examine(model: str) -> Result:
        with progress(f"Checking {model}") as update:
            result, setting = on_runtime(model, choice) if choice else on_backend(model, update)
        result = old.compared(model, setting, result) if old else result
        command = shlex.join(["twinfer", "check", model, *flags])
        say_report(report.as_lines(result, model, command), Exit[result.overall.name])
        if new and result.overall is Verdict.AGREE:
            new.record(model, setting, result)
        return result

    with destinations({**reports, SELF_CHECKED: save_baseline}, models, input_files):
        old = baseline and Baseline(baseline, models, must_exist=True)
        new = save_baseline and Baseline(save_baseline, models, must_exist=False)
        with checker:
            outcomes, statuses = _examine_all(models, examine)
        for path, render in (json_file, _as_json), (junit, as_junit), (html, _as_html):
            if path:
                statuses.append(_write(path, render(outcomes)))
        if save_baseline and new and new.recorded:
            statuses.append(_write(save_baseline, new.as_text()))
    raise typer.Exit(most_pressing(statuses))


def _examine_all(
    models: Sequence[str], examine: Callable[[str], Result]
) -> tuple[Outcomes, list[Exit]]:
    """A model that cannot be checked does not keep the others from it."""
    outcomes: list[tuple[str, Result | TwinferError]] = []
    statuses = []
    for model in models:
        try:
            result = examine(model)
        except (TwinferError, MemoryError) as fault:
            error = too_large(fault) if isinstance(fault, MemoryError) else fault
            outcomes.append((model, error))
            statuses.append(complain(error, about=model if models[1:] else ""))
        else:
            outcomes.append((model, result))
            statuses.append(Exit[result.overall.name])
    return outcomes, statuses


def _diagnosed(job: Job, run: Callable[[Job], Result]) -> Result:
    result = run(job)
    # Each try at a hang would take the whole timeout.
    if result.verdict is not Verdict.DISAGREE or result.has_hung:
        return result
    return replace(result, cures=find_cures(job, result.options, run))


def _write(path: Path, text: str) -> Exit:
    """A file that cannot be written costs neither the other files nor a disagreement's status."""
    try:
        if text:
            write_text(path, text)
    except TwinferError as error:
        return complain(error)
    return Exit.AGREE


def _as_json(outcomes: Outcomes) -> str:
    """A single model that could not be checked has no report."""
    reports = [
        report.as_json(x, model) if isinstance(x, Result) else report.error_as_json(x, model)
        for model, x in outcomes
    ]
    if reports[1:]:
        return report.json_text(reports)
    return "" if "error" in reports[0] else report.json_text(reports[0])


def _as_html(outcomes: Outcomes) -> str:
    from twinfer_harness.reports.html import as_html  # Jinja takes long to import.

    return as_html(outcomes)
