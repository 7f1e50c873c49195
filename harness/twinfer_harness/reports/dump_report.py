"""The result of `compare` as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from twinfer_harness.compare import DumpResult
from twinfer_harness.diffs.values.roundings import ANOTHER_RULE
from twinfer_harness.reports import report
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.system.text import listed

_FINDINGS_SHOWN = 10


def as_lines(result: DumpResult, model: str, dump: str) -> Iterator[str]:
    """The verdict, the first finding in full, and the others briefly."""
    yield f"{result.verdict.value}: {model}, as dumped in {dump}, judged as {result.arithmetic}"
    yield from (f"  {note}" for note in result.notes)
    yield report.diff_line(Kind.VALUE, result.verdict, summary(result))
    if result.findings:
        first = result.findings[0]
        yield f"Finding 1 of {len(result.findings)}: {Kind.VALUE.value}"
        yield from report.finding_lines(first)
        if ANOTHER_RULE in first.pattern:
            yield "  accept: --rounding any"
    if result.tensors_to_add:
        yield f"  add:    {listed(result.tensors_to_add)}"
    yield from _other_findings(result.findings[1:])


def summary(result: DumpResult) -> str:
    return report.sampled_summary(result.judgements, result.verdict)


def as_json(result: DumpResult, model: str, dump: str) -> dict[str, Any]:
    return {
        "format_version": report.FORMAT_VERSION,
        "model": model,
        "dump": dump,
        "verdict": result.verdict.value,
        "arithmetic": result.arithmetic,
        "fits": result.fits,
        "findings": list(map(report.finding_as_json, result.findings)),
        "tensors": [report.judgement_as_json(*entry) for entry in enumerate(result.judgements)],
        "tensors_to_add": result.tensors_to_add,
        "notes": result.notes,
    }


def _other_findings(findings: list[Finding]) -> Iterator[str]:
    """A line for each that no arithmetic explains, and one for each arithmetic."""
    unexplained = [finding for finding in findings if not finding.fits]
    for finding in unexplained[:_FINDINGS_SHOWN]:
        yield f"Also {finding.verdict.value}: {finding.tensor!r}: {finding.description}"
    if rest := unexplained[_FINDINGS_SHOWN:]:
        yield f"Also: {listed([finding.tensor for finding in rest])}"
    for name in dict.fromkeys(finding.fits for finding in findings if finding.fits):
        yield f"Fit {name}: {listed([each.tensor for each in findings if each.fits == name])}"
