"""`twinfer compare`."""

import enum
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from twinfer.errors import BindingError
from twinfer_harness import compare as dumps
from twinfer_harness import report
from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import Exit, progress, say_report
from twinfer_harness.files import read_arrays, require_writable, withdraw_report, write_text
from twinfer_harness.findings import Kind
from twinfer_harness.values.roundings import ANOTHER_RULE


class Rounding(enum.StrEnum):
    EXACT = "exact"
    ANY = "any"


def compare(
    model: options.ModelArgument,
    dump: Annotated[
        Path, typer.Argument(metavar="DUMP.npz", help="Inputs and results, by the model's names.")
    ],
    shape: options.ShapeOption = None,
    rounding: Annotated[
        Rounding, typer.Option(help="any accepts other ways to round a quantised result.")
    ] = Rounding.EXACT,
    json_file: Annotated[Path | None, typer.Option("--json", help="The report.")] = None,
) -> None:
    """Judge the tensors that another runtime has dumped."""
    require_writable(json_file, model, dump)
    withdraw_report(json_file)
    shapes = options.parse_shapes(shape)
    with progress(f"Comparing {dump}"):
        arrays = read_arrays(dump)
        try:
            result = dumps.compare(model, arrays, shapes, any_rounding=rounding is Rounding.ANY)
        except BindingError as error:
            raise BindingError(f"{dump} does not fit {model}: {error}") from None
    say_report(_as_lines(result, model, dump), result.verdict)
    if json_file:
        content = _as_json(result, model, dump)
        write_text(json_file, json.dumps(content, indent=2, allow_nan=False) + "\n")
    raise typer.Exit(Exit[result.verdict.name])


def _as_lines(result: dumps.DumpResult, model: str, dump: Path) -> Iterator[str]:
    yield f"{result.verdict.value}: {model}, as dumped in {dump}"
    yield report.diff_line(Kind.VALUE, result.verdict, report.values_summary(result.judgements))
    if result.findings:
        yield f"Finding 1 of {len(result.findings)}: {Kind.VALUE.value}"
        yield from report.finding_lines(result.findings[0])
        if ANOTHER_RULE in result.findings[0].pattern:
            yield "  accept: --rounding any"
    if result.tensors_to_add:
        yield f"  add:    {dumps.listed(result.tensors_to_add)}"


def _as_json(result: dumps.DumpResult, model: str, dump: Path) -> dict[str, Any]:
    return {
        "format_version": report.FORMAT_VERSION,
        "model": model,
        "dump": str(dump),
        "verdict": result.verdict.value,
        "findings": list(map(report.finding_as_json, result.findings)),
        "tensors": [report.judgement_as_json(*entry) for entry in enumerate(result.judgements)],
        "tensors_to_add": result.tensors_to_add,
    }
