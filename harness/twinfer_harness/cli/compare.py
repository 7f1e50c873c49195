"""`twinfer compare`."""

import enum
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from twinfer_harness import compare as dumps
from twinfer_harness.cli import options
from twinfer_harness.cli.outputs import destinations
from twinfer_harness.cli.terminal import Exit, progress, say_report
from twinfer_harness.diffs.values.roundings import ANOTHER_RULE
from twinfer_harness.reports import report
from twinfer_harness.results.findings import Kind
from twinfer_harness.system.destinations import JSON_REPORT
from twinfer_harness.system.files import write_text
from twinfer_harness.system.text import listed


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
    rounding: Annotated[
        Rounding, typer.Option(help="any accepts other ways to round a quantised result.")
    ] = Rounding.EXACT,
    json_file: Annotated[Path | None, typer.Option("--json", help="The report, or -.")] = None,
) -> None:
    """Judge the tensors that another runtime has dumped."""
    files, dump = [*dumped, *(input_files or ())], " and ".join(dumped)
    with destinations({JSON_REPORT: json_file}, [model], files):
        shapes, any_rounding = options.parse_shapes(shape), rounding is Rounding.ANY
        with progress(f"Comparing {dump}"):
            inputs, settings = options.read_inputs(input_files, image)
            results, _ = options.read_inputs(dumped, None)
            with options.fitting(model, shapes, settings, files) as fitter:
                arrays = fitter.dump(inputs, results)
                result = dumps.compare(model, arrays, shapes, any_rounding=any_rounding)
        say_report(_as_lines(result, model, dump), Exit[result.verdict.name])
        if json_file:
            write_text(json_file, report.json_text(_as_json(result, model, dump)))
    raise typer.Exit(Exit[result.verdict.name])


def _as_lines(result: dumps.DumpResult, model: str, dump: str) -> Iterator[str]:
    yield f"{result.verdict.value}: {model}, as dumped in {dump}"
    yield report.diff_line(Kind.VALUE, result.verdict, report.values_summary(result.judgements))
    if result.findings:
        yield f"Finding 1 of {len(result.findings)}: {Kind.VALUE.value}"
        yield from report.finding_lines(result.findings[0])
        if ANOTHER_RULE in result.findings[0].pattern:
            yield "  accept: --rounding any"
    if result.tensors_to_add:
        yield f"  add:    {listed(result.tensors_to_add)}"


def _as_json(result: dumps.DumpResult, model: str, dump: str) -> dict[str, Any]:
    return {
        "format_version": report.FORMAT_VERSION,
        "model": model,
        "dump": dump,
        "verdict": result.verdict.value,
        "findings": list(map(report.finding_as_json, result.findings)),
        "tensors": [report.judgement_as_json(*entry) for entry in enumerate(result.judgements)],
        "tensors_to_add": result.tensors_to_add,
    }
