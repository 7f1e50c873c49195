"""The check of another runtime: its production run first, then the fault's place and cures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from twinfer.api.arrays import as_input, require_input_names
from twinfer.compiler.options import Options
from twinfer.errors import UnsupportedError
from twinfer.graph.network import Signature
from twinfer.graph.types import Array
from twinfer.importers import ModelSource, read_model
from twinfer.importers.shapes import Shapes
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.isolation import STEP_SECONDS, Checker, InProcess
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.result import NO_PLAN, Result
from twinfer_harness.runtimes.adapters.function import Function
from twinfer_harness.runtimes.base import Runtime
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.driver import Driver, same_bits
from twinfer_harness.runtimes.files import open_file
from twinfer_harness.runtimes.registry import runtime_named
from twinfer_harness.search.runtimes.cures import find_cures, working
from twinfer_harness.search.runtimes.opinions import STANDARD, standard_opinion
from twinfer_harness.search.runtimes.placing import ONLY_WHOLE, is_wrong_alike, place
from twinfer_harness.search.runtimes.trials import Examiner, Trial
from twinfer_harness.system.text import NAMES_SHOWN, first_few
from twinfer_harness.verdict import Verdict

_BLUNT = 0.01
"""Outputs that could hide a fault of this share of their size say too little about the layers."""
_MOST_FAULTS = 3
"""How many faults are followed, where the cure of one lays bare the next."""


@dataclass
class Inquiry:
    """All that is known of a runtime on one case."""

    production: Trial
    evidence: Trial
    """The trial that gives the verdict."""
    piece: Trial | None = None
    """The fewest nodes that fail as a model of their own."""
    is_confirmed: bool = False
    """Whether onnx.reference gives twinfer's result for the piece."""
    takes_parts: bool = True
    """Whether the runtime runs the models that it is given, as far as is known."""
    cures: list[str] | None = None
    notes: list[str] = field(default_factory=list)


def check_runtime(
    model: ModelSource,
    runtime: str | Runtime | Callable[..., Any],
    inputs: Mapping[str, Array] | None = None,
    *,
    options: Mapping[str, str] | None = None,
    shapes: Shapes | None = None,
    arithmetic: str | None = None,
    any_rounding: bool | None = None,
    timeout: float = STEP_SECONDS,
    in_process: bool = False,
) -> Result:
    """`twinfer check`, for a runtime's name or a function of a model's path and its inputs.

    A function runs in a child process, and so must pickle, unless `in_process` is set.
    """
    if isinstance(runtime, str):
        runtime = runtime_named(runtime)
    elif not isinstance(runtime, Runtime):
        runtime = Function(getattr(runtime, "__name__", "function"), target=runtime)
    runtime.require_installed()
    given = {name: x.shape for name, x in (inputs or {}).items()}
    network = read_model(model, {**given, **(shapes or {})}, inputs=inputs)
    inputs = network.signature.unaliased(inputs or generate_inputs(network, 0))
    require_input_names(inputs, network.inputs)
    typed = {name: as_input(name, inputs[name], network.types[name]) for name in network.inputs}
    with InProcess() if in_process else Checker(timeout) as checker:
        runtime = runtime.with_options(options or {})
        examiner = Examiner(Driver(checker), runtime, arithmetic, any_rounding)
        return check_case(examiner, Case(open_file(model), typed))


def check_case(examiner: Examiner, case: Case, bisect: bool = True) -> Result:
    before = examiner.driver.runs
    inquiry = inquire(examiner, case, bisect)
    runs = examiner.driver.runs - before
    if bisect and inquiry.evidence.verdict is Verdict.DISAGREE:
        _add_cures(examiner, inquiry)
    run, judged = inquiry.production.run, inquiry.evidence.result
    return Result(
        backend=examiner.runtime.name,
        device=run.device or examiner.runtime.device or "its default device",
        device_class=run.device,
        options=Options(),
        plan=NO_PLAN,
        reference_kernels=0,
        float_tensors=frozenset(),
        findings=list(judged.findings),
        judgements=list(enumerate(judged.judgements)),
        has_hung=run.ending == "hung",
        cures=inquiry.cures,
        signature=case.network.signature if case.network else Signature(),
        coverage=run.coverage,
        version=run.version,
        arithmetic=judged.arithmetic,
        notes=[*judged.notes, *inquiry.notes],
        runtime_runs=runs,
    )


def inquire(
    examiner: Examiner, case: Case, places: bool = True, is_shallow: bool = False
) -> Inquiry:
    """Raises `UnsupportedError` if the runtime refuses the model.

    The outputs of a model that `is_shallow` are taken to show whatever goes wrong in it.
    """
    runtime = examiner.runtime
    if case.file.suffix not in runtime.formats:
        raise UnsupportedError(f"{runtime.name} reads only {' and '.join(runtime.formats)} files")
    if case.network and (random := case.network.signature.random_tensors):
        case = case.exposing(random)
    inquiry = _production(examiner, case)
    run = inquiry.evidence.run
    if run.coverage.total:
        inquiry.notes.append(run.coverage.describe(run.device))
    if inquiry.evidence.verdict is Verdict.INCONCLUSIVE and not (
        run.failure or run.coverage.is_none
    ):
        inquiry.evidence = _with_inner_tensors(examiner, inquiry.evidence)
    elif inquiry.evidence.verdict is Verdict.AGREE and not is_shallow:
        inquiry.evidence = _behind_blunt_outputs(examiner, inquiry.evidence)
    if places:
        _locate(examiner, inquiry)
    return inquiry


def _locate(examiner: Examiner, inquiry: Inquiry) -> None:
    """Each try at a hang would take the whole timeout, and an arithmetic has no place."""
    failed = inquiry.evidence
    if failed.verdict is not Verdict.DISAGREE or failed.run.ending == "hung" or failed.result.fits:
        return
    placement = place(examiner, failed)
    inquiry.evidence, inquiry.piece = placement.evidence, placement.piece
    inquiry.takes_parts = placement.note != ONLY_WHOLE
    inquiry.notes += filter(None, [placement.note])
    if inquiry.piece and not inquiry.piece.run.failure:
        _ask_the_standard(examiner, inquiry, inquiry.piece)


def _add_cures(examiner: Examiner, inquiry: Inquiry, faults: int = _MOST_FAULTS) -> None:
    """Switches are tried on the few nodes, and those that help then on the whole model."""
    failed, whole = inquiry.piece or inquiry.evidence, inquiry.production
    if failed.verdict is not Verdict.DISAGREE or failed.run.ending == "hung":
        return
    cures = find_cures(examiner, failed)
    inquiry.cures = list(cures)
    if not cures or failed.case is whole.case or whole.verdict is not Verdict.DISAGREE:
        return
    inquiry.cures = list(working(examiner, whole, cures))
    name, finest = next(iter(cures.items()))
    if name in inquiry.cures:
        return
    rest = examiner.on(finest).trial(whole.case, earlier=[whole])
    if rest.verdict is not Verdict.DISAGREE or faults == 1:
        inquiry.notes.append(f"{name} cures these nodes, but not the whole model")
        return
    behind = Inquiry(rest, rest)
    _locate(examiner.on(finest), behind)
    _add_cures(examiner.on(finest), behind, faults - 1)
    if rest is whole:  # The fault that was found first only takes this one's place.
        inquiry.evidence, inquiry.piece = behind.evidence, behind.piece
    else:
        nodes = first_few(behind.evidence.fault.nodes, NAMES_SHOWN)
        inquiry.notes.append(f"{name} cures these nodes, but another fault lies at {nodes}")
    further = [x for x in behind.cures or () if x not in cures and not x.startswith("without ")]
    inquiry.cures[:0] = [x if x.startswith(name) else f"{name} and {x}" for x in further]


def _production(examiner: Examiner, case: Case) -> Inquiry:
    """A crash is repeated before the runtime is blamed."""
    trial = examiner.trial(case)
    if trial.run.is_refusal and trial.verdict is Verdict.INCONCLUSIVE:
        raise UnsupportedError(f"while loading the model, {trial.fault.message}")
    if trial.run.ending != "crashed":
        return Inquiry(trial, trial)
    again = examiner.trial(case)
    if again.run.failure:
        return Inquiry(again, again)
    note = f"{trial.fault.message}; that did not recur when the run was repeated"
    if again.verdict is Verdict.DISAGREE or trial.run.was_killed:
        return Inquiry(again, again, notes=[note])
    doubt = replace(trial.fault, message=note, verdict=Verdict.INCONCLUSIVE)
    return Inquiry(again, replace(trial, result=replace(again.result, findings=[doubt])))


def _with_inner_tensors(examiner: Examiner, undecided: Trial) -> Trial:
    """The production run's outputs, judged from the inner tensors of another run.

    If that run has other outputs, it has rounded differently. It then speaks for the production
    run only where it agrees with it, but a fault of its own is still the runtime's.
    """
    case, outputs = undecided.case, undecided.run.outputs
    for names in filter(None, [case.inner_tensors, undecided.result.tensors_to_add]):
        opened = case.exposing(names)
        run = examiner.run(opened)
        if run.failure:
            continue
        merged = replace(run, outputs=run.outputs | outputs, second_outputs=None)
        trial = examiner.judged(opened, merged)
        if same_bits(outputs, run.outputs) or trial.verdict is Verdict.AGREE:
            return trial
        if any(x.verdict is Verdict.DISAGREE and x.tensor in names for x in trial.result.findings):
            note = "the outputs alone show too little; this is a run with more outputs"
            own = examiner.judged(opened, run)
            return replace(own, result=replace(own.result, notes=[*own.result.notes, note]))
    return _with_last_tensors(examiner, undecided)


def _with_last_tensors(examiner: Examiner, undecided: Trial) -> Trial:
    """Judged with as many of the last inner tensors as leave the outputs their bits."""
    case, names = undecided.case, undecided.case.inner_tensors
    while names := names[(len(names) + 1) // 2 :]:
        run = examiner.run(opened := case.exposing(names))
        if run.failure:
            break
        if same_bits(undecided.run.outputs, run.outputs):
            return examiner.judged(opened, run)
    return undecided


def _behind_blunt_outputs(examiner: Examiner, agreed: Trial) -> Trial:
    """A class, a quantised score or a saturated sigmoid can stay right while a layer is wrong.

    Only sampling measures how much an output shows, so one within a bound may be blunt too.
    """
    case, judgements = agreed.case, agreed.result.judgements
    is_discrete = any(y.dtype.kind != "f" for y in agreed.run.outputs.values())
    is_vague = any(x.sampled and x.sampled.smallest_fault > _BLUNT for x in judgements)
    is_blunt = is_discrete or is_vague
    if not case.inner_tensors or (not is_blunt and all(x.sampled for x in judgements)):
        return agreed
    opened = case.exposing(case.inner_tensors)
    run = examiner.run(opened)
    is_flat = all(len(np.unique(y)) <= 2 for y in agreed.run.outputs.values())
    if run.failure and is_blunt and is_flat:
        message = (
            "the outputs are right, but hold too few different values for a fault to show, and "
            f"{examiner.runtime.name} gives no inner tensors; try inputs that do not saturate them"
        )
        doubt = Finding(Kind.VALUE, 0, (), "", message, verdict=Verdict.INCONCLUSIVE)
        return replace(agreed, result=replace(agreed.result, findings=[doubt]))
    if not same_bits(agreed.run.outputs, run.outputs):
        return agreed
    trial = examiner.judged(opened, run)
    return agreed if trial.verdict is Verdict.INCONCLUSIVE else trial


def _ask_the_standard(examiner: Examiner, inquiry: Inquiry, piece: Trial) -> None:
    """If onnx.reference has the runtime's result, then twinfer may be the one that is wrong."""
    third = standard_opinion(examiner, piece.case)
    if third and third.verdict is Verdict.AGREE:
        inquiry.is_confirmed = True
        inquiry.notes.append(f"{STANDARD.name} confirms twinfer's result for these nodes")
    elif third and third.fails_like(piece) and is_wrong_alike(piece, third, piece.case.values):
        evidence = inquiry.evidence
        first, *others = evidence.result.findings
        cause = f"but {STANDARD.name} has the runtime's result, so twinfer may misread the model"
        doubt = replace(first, message=f"{first.message}, {cause}", verdict=Verdict.INCONCLUSIVE)
        findings = sorted([doubt, *others], key=lambda x: x.verdict is not Verdict.DISAGREE)
        inquiry.evidence = replace(evidence, result=replace(evidence.result, findings=findings))
        inquiry.piece = None
