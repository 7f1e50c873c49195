"""A check's result as JSON and as text."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from twinfer.errors import TwinferError
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.results.result import NOT_APPLICABLE, Result
from twinfer_harness.system.text import both_ends
from twinfer_harness.verdict import Verdict

FORMAT_VERSION = 1


def as_json(result: Result, model: str) -> dict[str, Any]:
    """Strict JSON has no NaN or infinity, so those numbers are written as strings."""
    plan = result.plan
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "backend": result.backend,
        "other_backends": list(result.other_backends),
        "device": result.device,
        "version": result.version or None,
        "signature": result.signature.key,
        "signatures_left_out": list(result.signature.left_out),
        "steps": result.coverage._asdict(),
        "runs": list(result.runs),
        "verdict": result.overall.value,
        "arithmetic": result.arithmetic,
        "fits": result.fits,
        "runtime_runs": result.runtime_runs,
        "second_opinion": result.second_opinion,
        "notes": result.notes,
        "diffs": {kind.value: result.status_of(kind) for kind in reversed(Kind)},
        "findings": [finding_as_json(finding) for finding in result.findings],
        "cures": result.cures,
        "regressions": result.regressions,
        "warnings": result.warnings,
        "unavailable": result.unavailable,
        "plan": {
            "kernels": plan.kernels,
            "reference_kernels": result.reference_kernels,
            "arena_bytes": plan.arena_size,
            "lower_bound_bytes": plan.lower_bound,
        }
        if result.has_plan
        else None,
        "tensors": [judgement_as_json(*entry) for entry in result.judgements],
        "drift": {name: _number(drift) for name, drift in result.drift.items()},
    }


def error_as_json(error: TwinferError, model: str) -> dict[str, Any]:
    """The report of a model that could not be checked."""
    return {
        "format_version": FORMAT_VERSION,
        "model": model,
        "verdict": Verdict.INCONCLUSIVE.value,
        "findings": [],
        "error": str(error),
    }


def json_text(content: object) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def _number(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def judgement_as_json(position: int, judgement: Judgement) -> dict[str, Any]:
    return {
        "step": position,
        "tensor": judgement.tensor,
        "nodes": list(judgement.nodes),
        "verdict": judgement.verdict.value,
        "arithmetic": list(judgement.arithmetic),
        "error_over_bound": _number(judgement.worst_ratio),
        "rms_error_over_deviation": _number(judgement.rms_ratio),
        "sampled": judgement.sampled
        and {key: _number(value) for key, value in asdict(judgement.sampled).items()},
    }


def finding_as_json(finding: Finding) -> dict[str, Any]:
    worst = finding.worst
    return {
        "kind": finding.kind.value,
        "verdict": finding.verdict.value,
        "step": finding.step,
        "nodes": list(finding.nodes),
        "tensor": finding.tensor,
        "message": finding.message,
        "pattern": finding.pattern,
        "fits": finding.fits,
        "worst": worst
        and {
            "index": list(worst.index),
            "got": _number(worst.got),
            "expected": _number(worst.expected),
            "bound": _number(worst.bound),
        },
    }


def in_bytes(size: int) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def against_bound(size: int, bound: int) -> str:
    return f"{size / bound if bound else 1:.3f}× the lower bound"


def as_lines(result: Result, model: str, command: str) -> Iterator[str]:
    """The verdict, a line for each diff, then the first finding and how to see it again."""
    yield f"{result.headline}: {model}, {result.subject}"
    yield from (f"  {line}" for line in result.scope)
    yield from _diff_lines(result)
    if result.runs:
        yield f"  runs judged: {', '.join(result.runs)}"
    if result.second_opinion:
        yield f"  second opinion: {result.second_opinion}"
    if result.findings:
        yield from _first_finding(result)
        if result.cures is not None:
            yield f"  cure:   {'; '.join(result.cures) or 'none of the switches'}"
    yield from (f"  note:   {note}" for note in result.notes)
    if result.findings:
        yield f"  again:  {command}"
    yield from _first_few("Worse than the baseline", result.regressions, 5)
    yield from _first_few("Warning", result.warnings, 1)


def _diff_lines(result: Result) -> Iterator[str]:
    plan, judged = result.plan, [judgement for _, judgement in result.judgements]
    if not result.has_plan:
        summary = sampled_summary(judged, result.verdict) if judged else "no outputs"
        yield diff_line(Kind.VALUE, result.verdict_of(Kind.VALUE), summary)
        yield from (f"  {kind.value + 's':7}{NOT_APPLICABLE}" for kind in (Kind.STATE, Kind.PLAN))
        return
    values = values_summary(judged)
    if result.drift:
        values += f"; drift {max(result.drift.values()):.1e}"
    states = [f"{len(result.calls)} handle calls replayed"]
    states += [f"{comparison} is unavailable" for comparison in result.unavailable]
    summaries = {
        Kind.VALUE: values if judged else "not run",
        Kind.STATE: "; ".join(states) if result.calls else "not run",
        Kind.PLAN: f"{plan.kernels} kernels (reference: {result.reference_kernels}); "
        f"arena {in_bytes(plan.arena_size)}, {against_bound(plan.arena_size, plan.lower_bound)}",
    }
    for kind, summary in summaries.items():
        yield diff_line(kind, result.verdict_of(kind), summary)


def sampled_summary(judged: Sequence[Judgement], verdict: Verdict) -> str:
    """With samples, the largest drift and the largest fault that could have passed."""
    text = values_summary(judged)
    sampled = [judgement.sampled for judgement in judged if judgement.sampled]
    if not sampled:
        return text
    worst = max(sampled, key=lambda sizes: sizes.drift)
    text += f"; sampled drift {worst.drift:.1e}, expected {worst.expected:.1e}"
    if verdict is Verdict.AGREE:
        text += f"; a fault of {max(sizes.smallest_fault for sizes in sampled):.1e} would show"
    return text


def values_summary(judged: Sequence[Judgement]) -> str:
    worst = max((judgement.worst_ratio for judgement in judged), default=0)
    tensors = "1 tensor" if len(judged) == 1 else f"{len(judged)} tensors"
    summary = f"{tensors}; worst error {worst:.2g} of its bound"
    declared = dict.fromkeys(name for judgement in judged for name in judgement.arithmetic)
    return "; ".join([summary, *declared])


def diff_line(kind: Kind, verdict: Verdict, summary: str) -> str:
    return f"  {kind.value + 's':7}{verdict.value:13}{summary}"


def _first_few(title: str, lines: list[str], count: int) -> Iterator[str]:
    shown = [f"{title}: {line}" for line in lines[:count]]
    if len(lines) > count:
        shown[-1] += f" (and {len(lines) - count} more)"
    yield from shown


def _first_finding(result: Result) -> Iterator[str]:
    first, count = result.findings[0], len(result.findings)
    if result.has_plan:
        place = f"at step {first.step} ({result.plan.steps[first.step].label})"
    else:
        place = f"after {result.runtime_runs} run{'' if result.runtime_runs == 1 else 's'}"
    yield f"Finding 1 of {count}: {first.kind.value}, {place}"
    yield from finding_lines(first)


def finding_lines(finding: Finding) -> Iterator[str]:
    if finding.nodes:
        yield f"  nodes:  {both_ends(finding.nodes)}"
    if finding.tensor:
        yield f"  tensor: {finding.tensor}"
    yield f"  fault:  {finding.message}"
    if finding.pattern:
        yield f"  where:  {finding.pattern}"
    if finding.fits:
        # Half precision that leaves its last result unrounded has the same errors as TF32.
        alike = ", or float16 with float32 outputs" if finding.fits == "tf32" else ""
        advice = f"if that is intended, add --arithmetic {finding.fits}"
        yield f"  fits:   {finding.fits}{alike}; {advice}"
    if worst := finding.worst:
        numbers = f"got {worst.got:.9g}, expected {worst.expected:.9g}, bound {worst.bound:.3g}"
        yield f"  worst:  at {list(worst.index)} {numbers}"
