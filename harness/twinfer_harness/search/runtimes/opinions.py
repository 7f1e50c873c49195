"""Asks others how they read a model, since an error of the import would fool both twins."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from twinfer.errors import TwinferError
from twinfer.graph.types import Array
from twinfer_harness.results.findings import Finding
from twinfer_harness.results.result import Result
from twinfer_harness.runtimes.adapters.onnx_reference import OnnxReference
from twinfer_harness.runtimes.base import ONNX
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.driver import Driver
from twinfer_harness.runtimes.files.base import ModelFile
from twinfer_harness.runtimes.registry import home_runtime
from twinfer_harness.search.runtimes.trials import Examiner, Trial
from twinfer_harness.verdict import Verdict

STANDARD = OnnxReference("onnx.reference")
_MOST_STEPS = 64
"""onnx.reference is slow, so it is asked only about this many nodes."""
_MOST_BYTES = 2**29
"""Of the inner tensors that are asked for."""


def standard_opinion(examiner: Examiner, case: Case) -> Trial | None:
    """The trial of onnx.reference on a few nodes, if it can run them."""
    if case.file.suffix != ONNX or len(case.steps) > _MOST_STEPS:
        return None
    trial = Examiner(examiner.driver, STANDARD).trial(case)
    return None if trial.run.failure else trial


def with_second_opinion(
    result: Result, driver: Driver, file: ModelFile, inputs: Mapping[str, Array]
) -> Result:
    """A backend's result, with what the format's own runtime says of the import.

    A node that it reads differently says nothing about the backend, and is inconclusive.
    """
    opinion, mismatches = _second_opinion(driver, file, inputs)
    positions = {node: at for at, step in enumerate(result.plan.steps) for node in step.nodes}
    findings = [
        replace(each, step=max((positions.get(node, 0) for node in each.nodes), default=0))
        for each in mismatches
    ]
    return replace(result, second_opinion=opinion, findings=[*result.findings, *findings])


def _second_opinion(
    driver: Driver, file: ModelFile, inputs: Mapping[str, Array]
) -> tuple[str, list[Finding]]:
    home = home_runtime(file.suffix)
    if not home.is_installed:
        return f"none; pip install 'twinfer[{home.name}]' to have one", []
    examiner = Examiner(driver, home.unoptimised() or home)
    try:
        case = Case(file, inputs)
        trial = examiner.trial(case.exposing(_affordable(case)))
    except TwinferError as error:
        return f"none, since {error}", []
    if trial.run.failure:
        return f"none, since {trial.fault.message}", []
    who = f"{home.name} {trial.run.version}"
    mismatches = [x for x in trial.result.findings if x.verdict is Verdict.DISAGREE]
    if findings := list(_unsettled(examiner, case, mismatches, who)):
        return f"{who} reads the model differently", findings
    if mismatches:
        count = f"{len(mismatches)} of {len(trial.result.judgements)} tensors"
        return f"{who} differs in {count}, where {STANDARD.name} sides with twinfer", []
    if unjudged := len(trial.result.findings):
        return f"{who} reads the model alike, but {unjudged} of its tensors show nothing", []
    return f"{who} reads the model alike", []


def _affordable(case: Case) -> list[str]:
    names = case.inner_tensors
    size = sum(case.types[name].nbytes for name in names)
    return names[:: 1 + size // _MOST_BYTES]


def _unsettled(
    examiner: Examiner, case: Case, mismatches: list[Finding], who: str
) -> Iterator[Finding]:
    """A runtime has faults of its own, so onnx.reference breaks the tie for each kind of node."""
    is_settled: dict[tuple[str, ...], bool] = {}
    for mismatch in mismatches:
        steps = [node for node in case.steps if node.name in mismatch.nodes]
        kinds = tuple(node.kind for node in steps)
        if kinds not in is_settled:
            third = (
                standard_opinion(examiner, case.piece(steps)) if steps and case.has_pieces else None
            )
            is_settled[kinds] = third is not None and third.verdict is Verdict.AGREE
        if not is_settled[kinds]:
            what = " and ".join(dict.fromkeys(kinds)) or "this tensor"
            message = (
                f"twinfer and {who} read {what} differently, which is no fault of the backend: "
                f"{mismatch.message}"
            )
            yield replace(mismatch, message=message, verdict=Verdict.INCONCLUSIVE, fits=None)
