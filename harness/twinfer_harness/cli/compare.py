"""`twinfer compare`."""

import enum
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from twinfer.errors import ArgumentError
from twinfer_harness import compare as dumps
from twinfer_harness.cli import options
from twinfer_harness.cli.outputs import destinations
from twinfer_harness.cli.terminal import Exit, progress, say_report
from twinfer_harness.inputs.reading import Entry
from twinfer_harness.reports import dump_report
from twinfer_harness.reports.junit import dump_as_junit
from twinfer_harness.reports.report import json_text
from twinfer_harness.results.arithmetic import SPELLING, arithmetic_named
from twinfer_harness.system.destinations import HTML_REPORT, JSON_REPORT, JUNIT_REPORT
from twinfer_harness.system.files import write_text


class Rounding(enum.StrEnum):
    EXACT = "exact"
    ANY = "any"


def compare(
    model: options.ModelArgument,
    dumped: Annotated[
        list[str],
        typer.Argument(
            metavar="DUMP...",
            help="Inputs and results by the model's names: a .npz file, a folder of .npy, .pb "
            "or raw files, or NAME=PATH.",
        ),
    ],
    input_files: options.InputOption = None,
    image: options.ImageOption = None,
    shape: options.ShapeOption = None,
    arithmetic: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"How the runtime computed: {SPELLING}.",
            show_default="the model's types",
        ),
    ] = None,
    rounding: Annotated[
        Rounding, typer.Option(help="any accepts other ways to round a quantised result.")
    ] = Rounding.EXACT,
    names: Annotated[
        Path | None, typer.Option(help="A JSON object from the dump's names to the model's.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="The report, or -.")] = None,
    junit: Annotated[Path | None, typer.Option(help="The report as JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(help="The report as one web page.")] = None,
) -> None:
    """Judge what another runtime gave: its final outputs, or any tensors that it dumped."""
    files, dump = [*dumped, *(input_files or ())], " and ".join(dumped)
    reports = {JSON_REPORT: json_file, JUNIT_REPORT: junit, HTML_REPORT: html}
    if arithmetic is not None:
        arithmetic_named(arithmetic)  # A wrong name is no fault of the dump.
    with destinations(reports, [model], files):
        shapes = options.parse_shapes(shape)
        with progress(f"Comparing {dump}") as update:
            inputs, settings = options.read_inputs(input_files, image)
            results, _ = options.read_inputs(dumped, None)
            if names:
                results = _renamed(results, names)
            with options.fitting(model, shapes, settings, files) as fitter:
                result = dumps.compare(
                    model,
                    fitter.dump(inputs, results),
                    shapes,
                    arithmetic=arithmetic,
                    any_rounding=rounding is Rounding.ANY,
                    progress=update,
                )
        say_report(dump_report.as_lines(result, model, dump), Exit[result.verdict.name])
        if json_file:
            write_text(json_file, json_text(dump_report.as_json(result, model, dump)))
        if junit:
            write_text(junit, dump_as_junit(result, model))
        if html:
            from twinfer_harness.reports.html import dump_as_html  # Jinja takes long to import.

            write_text(html, dump_as_html(result, model, dump))
    raise typer.Exit(Exit[result.verdict.name])


def _renamed(entries: list[Entry], path: Path) -> list[Entry]:
    try:
        names = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ArgumentError(f"cannot read the names in {path}: {error}") from None
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ArgumentError(f'{path} must hold a JSON object, as {{"in the dump": "in the model"}}')
    return [
        replace(entry, name=names.get(entry.name or entry.hint, entry.name)) for entry in entries
    ]
