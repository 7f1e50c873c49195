"""Results as one HTML file that needs no network and no script."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from twinfer.errors import TwinferError
from twinfer.tensors.storage import State
from twinfer_harness.compare import DumpResult
from twinfer_harness.reports.dump_report import summary
from twinfer_harness.reports.report import against_bound, in_bytes
from twinfer_harness.results.findings import Kind
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.results.result import Result
from twinfer_harness.system.text import plain
from twinfer_harness.verdict import Verdict

WIDTH, HEIGHT = 900, 220
_DECADES = range(-4, 4)
"""The error axis, in powers of ten of the bound."""
_DRIFTS = (1e-8, 10.0)
"""The ends of both axes, where observed error is set against expected error."""
_POINT = 7


@dataclass(frozen=True)
class Box:
    """A rectangle in a chart of `WIDTH` by `HEIGHT`, with its style class and its tooltip."""

    x: float
    y: float
    width: float
    height: float
    style: str
    title: str


def as_html(outcomes: Sequence[tuple[str, Result | TwinferError]]) -> str:
    sections = [_section(model, outcome) for model, outcome in outcomes]
    return _render("report.html", command="check", sections=sections, kinds=list(reversed(Kind)))


def dump_as_html(result: DumpResult, model: str, dump: str) -> str:
    judgements = result.judgements
    steps = (finding.step for finding in result.findings if finding.step < len(judgements))
    failing = next((judgements[step] for step in steps if judgements[step].heat is not None), None)
    return _render(
        "dump.html",
        command="compare",
        r=result,
        model=model,
        dump=dump,
        summary=summary(result),
        points=list(_drift_points(judgements)),
        drifts=_DRIFTS,
        errors=list(_error_bars(list(enumerate(judgements)), len(judgements))),
        failing=failing,
        heat=list(_heat_cells(failing)) if failing else [],
    )


def _render(template: str, **content: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("twinfer_harness.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(plain=plain, in_bytes=in_bytes, against_bound=against_bound)
    return environment.get_template(template).render(
        content,
        decades=[(f"{10.0**power:g}", _error_height(10.0**power)) for power in _DECADES],
        width=WIDTH,
        height=HEIGHT,
    )


def _section(model: str, outcome: Result | TwinferError) -> dict[str, Any]:
    if isinstance(outcome, TwinferError):
        return {"model": model, "result": None, "error": str(outcome).split("\n")}
    failing = next((j for _, j in outcome.judgements if j.heat is not None), None)
    columns = len(outcome.plan.steps) or len(outcome.judgements) or 1
    return {
        "model": model,
        "result": outcome,
        "errors": list(_error_bars(outcome.judgements, columns)),
        "failing": failing,
        "heat": list(_heat_cells(failing)) if failing else [],
        "blocks": list(_memory_blocks(outcome)) if outcome.has_plan else [],
        "calls": list(_state_marks(outcome)),
    }


def _error_height(ratio: float) -> float:
    power = math.log10(ratio) if ratio > 0 else -math.inf
    return HEIGHT * min(max((power - _DECADES[0]) / (len(_DECADES) - 1), 0), 1)


def _drift_points(judgements: Sequence[Judgement]) -> Iterator[Box]:
    for judgement in judgements:
        if sizes := judgement.sampled:
            powers = np.log10(np.clip([sizes.expected, sizes.drift], *_DRIFTS))
            across, up = np.interp(powers, np.log10(_DRIFTS), (0, 1)).tolist()
            left, top = WIDTH * across - _POINT / 2, HEIGHT * (1 - up) - _POINT / 2
            title = f"{judgement.tensor}: {sizes.drift:.2g}, expected {sizes.expected:.2g}"
            yield Box(left, top, _POINT, _POINT, judgement.verdict.value, title)


def _error_bars(judgements: Sequence[tuple[int, Judgement]], steps: int) -> Iterator[Box]:
    column = WIDTH / steps
    for position, judgement in judgements:
        height = max(_error_height(judgement.worst_ratio), 1.5)
        title = f"step {position}, {judgement.tensor}: {judgement.worst_ratio:.2g} of its bound"
        style = judgement.verdict.value
        yield Box(position * column, HEIGHT - height, column * 0.85, height, style, title)


def _heat_cells(judgement: Judgement) -> Iterator[Box]:
    assert judgement.heat is not None
    rows, columns = judgement.heat.shape
    width, height = WIDTH / columns, HEIGHT / rows
    for (row, column), ratio in np.ndenumerate(judgement.heat):
        level = sum(not ratio <= limit for limit in (0.1, 1, 10, 1000))
        yield Box(column * width, row * height, width, height, f"heat{level}", f"{ratio:.2g}")


def _memory_blocks(result: Result) -> Iterator[Box]:
    plan = result.plan
    ends: dict[int, int] = {}
    for block in plan.blocks:
        ends[block.bin] = max(ends.get(block.bin, 0), block.offset + block.size)
    starts = dict(zip(ends, np.cumsum([0, *ends.values()]).tolist()))
    column, scale = WIDTH / len(plan.steps), HEIGHT / (sum(ends.values()) or 1)
    accused = {f.tensor for f in result.findings if f.verdict is Verdict.DISAGREE}
    for block in plan.blocks:
        top = HEIGHT - (starts[block.bin] + block.offset + block.size) * scale
        style = "block" if accused.isdisjoint(block.tensors) else "block disagree"
        title = f"{', '.join(block.tensors)}: {block.size} bytes at {block.offset}"
        span = (block.last - block.first + 1) * column
        yield Box(block.first * column, top, span, block.size * scale, style, title)


def _state_marks(result: Result) -> Iterator[Box]:
    """A row for each named tensor, and a bar for as long as it stays in a state with storage."""
    calls = [(position, call) for position, call in result.calls if call.label]
    used = dict.fromkeys(call.label for _, call in calls if call.name == "kernel")
    rows = {label: row for row, label in enumerate(used)}
    calls = [(position, call) for position, call in calls if call.label in rows]
    column, height = WIDTH / (len(calls) or 1), HEIGHT / (len(rows) or 1)
    ends: dict[str, int] = {}
    for index, (position, call) in reversed(list(enumerate(calls))):
        is_mapped = call.after in (State.MAPPED, State.MAP_PENDING)
        span = ends.get(call.label, len(calls)) - index if is_mapped else 1
        ends[call.label] = index
        style = "disagree" if call.error else "kernel" if call.name == "kernel" else call.after.name
        title = (
            f"step {position}, {call.label}: {call.name}, {call.before.name} to {call.after.name}"
        )
        yield Box(index * column, rows[call.label] * height, span * column, height, style, title)
