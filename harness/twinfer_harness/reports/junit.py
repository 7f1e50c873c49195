"""Results as JUnit XML: a suite for each model, and a case for each diff."""

from collections.abc import Sequence
from xml.etree import ElementTree

from twinfer.errors import TwinferError
from twinfer_harness.compare import DumpResult
from twinfer_harness.reports.report import finding_lines
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.result import NOT_APPLICABLE, Result
from twinfer_harness.system.text import plain
from twinfer_harness.verdict import Verdict

_TAGS = {Verdict.DISAGREE: "failure", Verdict.INCONCLUSIVE: "error"}
_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(outcomes: Sequence[tuple[str, Result | TwinferError]]) -> str:
    """What is inconclusive, or could not be checked, is an error, so that it never shows green."""
    root = ElementTree.Element("testsuites", name="twinfer check")
    for model, outcome in outcomes:
        suite = ElementTree.SubElement(root, "testsuite", name=plain(model))
        if isinstance(outcome, TwinferError):
            _add_case(suite, "load", "error", str(outcome).split("\n"))
            continue
        for kind in reversed(Kind):
            if outcome.status_of(kind) == NOT_APPLICABLE:
                _add_case(suite, kind.value, "skipped", [NOT_APPLICABLE])
                continue
            lines = [
                f"step {f.step}, nodes {list(f.nodes)}, tensor {f.tensor!r}: {f.description}"
                for f in outcome.findings
                if f.kind is kind
            ]
            _add_case(suite, kind.value, _TAGS.get(outcome.verdict_of(kind)), lines or ["not run"])
        if outcome.regressions:
            lines = [f"regressed: {line}" for line in outcome.regressions]
            _add_case(suite, "baseline", "failure", lines)
        if outcome.warnings:
            ElementTree.SubElement(suite, "system-err").text = "\n".join(
                map(plain, outcome.warnings)
            )
    return _as_text(root)


def dump_as_junit(result: DumpResult, model: str) -> str:
    """A case for each tensor that was judged or is missing."""
    root = ElementTree.Element("testsuites", name="twinfer compare")
    suite = ElementTree.SubElement(root, "testsuite", name=plain(model))
    cases: dict[str, Finding | None] = dict.fromkeys(each.tensor for each in result.judgements)
    cases |= {finding.tensor: finding for finding in result.findings}
    for tensor, finding in cases.items():
        if finding:
            lines = [finding.description, *(line.strip() for line in finding_lines(finding))]
            _add_case(suite, plain(tensor), _TAGS[finding.verdict], lines)
        else:
            _add_case(suite, plain(tensor), None, [])
    if result.notes:
        ElementTree.SubElement(suite, "system-err").text = "\n".join(map(plain, result.notes))
    return _as_text(root)


def _as_text(root: ElementTree.Element) -> str:
    for element in root, *root:
        for count, tag in _COUNTS.items():
            element.set(count, str(len(list(element.iter(tag)))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"


def _add_case(suite: ElementTree.Element, name: str, tag: str | None, lines: Sequence[str]) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=name)
    if tag:
        problem = ElementTree.SubElement(case, tag, message=plain(lines[0]))
        problem.text = "\n".join(map(plain, lines))
