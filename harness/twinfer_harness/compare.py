"""The value diff for tensors that another runtime dumped, under the model's own names."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.loops import unrolled
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Array
from twinfer.importers import ModelSource
from twinfer.importers.arguments import Arguments
from twinfer.importers.shapes import DeclaredShape, Shapes
from twinfer.importers.sources import is_tflite, open_model
from twinfer_harness.diffs.values.dumps.assumptions import Importer, best_reading
from twinfer_harness.diffs.values.dumps.cuts import cuts_of
from twinfer_harness.diffs.values.dumps.readings import Reading
from twinfer_harness.diffs.values.evidence import ALL_EMPTY, NO_EVIDENCE
from twinfer_harness.diffs.values.naming.fits import Fit
from twinfer_harness.inputs.dumps import FittedDump
from twinfer_harness.inputs.unknown_nodes import around_unknown_nodes
from twinfer_harness.results.arithmetic import FORMATS, Arithmetic, arithmetic_named
from twinfer_harness.results.findings import Finding, Kind, fitting_all
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.system.text import listed
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class DumpResult:
    """A step is a position in `judgements`, which are in a topological order."""

    findings: list[Finding]
    """Those that no arithmetic explains, those that one does, then the inconclusive ones."""
    judgements: list[Judgement]
    tensors_to_add: list[str]
    """What a dump should also hold, to settle the findings or to narrow them down."""
    arithmetic: str = "float32"
    """What the dump was judged against."""
    fits: str | None = None
    """The arithmetic that explains every disagreement, if there is one."""
    notes: list[str] = field(default_factory=list)
    """What was left out of the dump or the model, and what was transposed."""

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict if self.findings else Verdict.AGREE


def compare(
    model: ModelSource,
    dump: Mapping[str, Array],
    shapes: Shapes | None = None,
    *,
    arithmetic: str | None = None,
    any_rounding: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> DumpResult:
    """Judge each tensor of `dump` from the nearest earlier ones that it holds.

    `arithmetic` names how the runtime computed, if not in the model's own types. Raises
    `BindingError` or `ArgumentError` if the dump does not fit the model, or holds nothing that the
    model computes.
    """
    dump = {name: np.asarray(x) for name, x in dump.items()}
    declared = None if arithmetic is None else arithmetic_named(arithmetic)
    (network, read), unknown_nodes = around_unknown_nodes(
        model, dump, lambda source: _open(source, dump, shapes or {})
    )
    outputs = [x for x in network.model_outputs if x not in network.signature.inner_outputs]
    declared = replace(
        declared or _of_types(network, outputs),
        any_rounding=any_rounding,
        approximates=True,
        may_clamp=is_tflite(model),
        fuses=True,
    )
    reading = Reading(network, outputs, dump, declared, progress)
    _require_results(reading)
    reading, judgements = best_reading(reading, read)
    if all(x.verdict is Verdict.AGREE and not x.elements for x in judgements):
        judgements = [
            replace(x, verdict=Verdict.INCONCLUSIVE, reason=ALL_EMPTY) for x in judgements
        ]
    fits = _fits(reading, judgements)
    findings = [
        _finding(step, judgement, fits.get(step))
        for step, judgement in enumerate(judgements)
        if judgement.verdict is not Verdict.AGREE
    ]
    missing = [name for name in outputs if name not in dump]
    findings += [_absence(reading, name, len(judgements)) for name in missing]
    findings.sort(key=lambda finding: (finding.verdict is not Verdict.DISAGREE, bool(finding.fits)))
    to_add = [name for finding in findings for name in _to_add(reading, finding)]
    return DumpResult(
        findings,
        judgements,
        list(dict.fromkeys([*to_add, *missing])),
        declared.name,
        fitting_all(findings),
        list(_notes(reading.fitted, unknown_nodes)),
    )


def _open(
    model: ModelSource, dump: Mapping[str, Array], shapes: Shapes
) -> tuple[Network, Importer]:
    """The model with every tensor as an output, and what imports it on other assumptions."""

    def settled(declared: Mapping[str, DeclaredShape], signature: Signature) -> Shapes:
        inputs = [name for name in declared if name not in signature.optional_inputs]
        _require_inputs(inputs, dump)
        return {**{name: dump[name].shape for name in inputs}, **signature.unaliased(shapes)}

    def read(found: Sequence[bytes]) -> Network:
        try:
            return unrolled(open_model(model, every_tensor=True)(settled, Arguments(dump, found)))
        except ArgumentError as error:
            raise BindingError(str(error)) from None

    network = read(())
    _require_inputs(network.inputs, dump)
    if missing := [name for name in network.signature.random_tensors if name not in dump]:
        raise BindingError(
            f"it lacks the random tensors {listed(missing)}, which no judge can know"
        )
    return network, read


def _require_inputs(inputs: Collection[str], dump: Mapping[str, Array]) -> None:
    if missing := [name for name in inputs if name not in dump]:
        raise BindingError(
            f"it lacks the model's inputs {listed(missing)}; it holds {listed(dump)}"
        )


def _require_results(reading: Reading) -> None:
    network, outputs, unknown = reading.network, reading.outputs, reading.fitted.unknown
    if not any(x in outputs or network.outputs[x] in network.producers for x in reading.names):
        strangers = f"no tensor is called {listed(unknown)}, so " if unknown else ""
        raise BindingError(
            f"{strangers}there is nothing to judge; add the outputs {listed(outputs)}"
        )


def _of_types(network: Network, outputs: Collection[str]) -> Arithmetic:
    """That of a model whose floats are all of one type. A tensor's own type always counts too."""
    types = {network.types[name].dtype for name in network.outputs.values()}
    if small := network.signature.small_types:
        # Their holders are float32, so only the inputs and outputs tell what the model has.
        ends = {name: name for name in network.inputs} | {x: network.outputs[x] for x in outputs}
        types = {small.get(name, network.types[tensor].dtype) for name, tensor in ends.items()}
    names = {FORMATS[dtype].name for dtype in types if dtype in FORMATS}
    return arithmetic_named(names.pop()) if len(names) == 1 else Arithmetic()


def _fits(reading: Reading, judgements: Sequence[Judgement]) -> dict[int, Fit | None]:
    """By the step of each disagreement. The largest tensors, which show the most, go first."""
    steps = [step for step, each in enumerate(judgements) if each.verdict is Verdict.DISAGREE]
    fits: dict[int, Fit | None] = dict.fromkeys(steps)
    established: list[Arithmetic] = []
    largest_first = sorted(steps, key=lambda step: -judgements[step].elements)
    waiting = [step for step in largest_first if judgements[step].elements]
    unmarked: list[int] = []
    while waiting:
        step = waiting.pop(0)
        tensor = reading.network.outputs[judgements[step].tensor]
        fit = fits[step] = reading.judge.fit(tensor, established)
        if fit and not fit.has_marks:
            unmarked.append(step)
        elif fit and fit.arithmetic not in established:
            established.append(fit.arithmetic)
            waiting, unmarked = waiting + unmarked, []
    return fits


def _finding(step: int, judgement: Judgement, fit: Fit | None) -> Finding:
    """An arithmetic that fits says more than a pattern does."""
    finding = Finding(
        *(Kind.VALUE, step, judgement.nodes, judgement.tensor),
        *(judgement.reason, judgement.worst, judgement.verdict),
    )
    if fit and fit.has_marks:
        return replace(finding, fits=fit.arithmetic.name)
    hint = fit and (
        f"{fit.arithmetic.name} or coarser rounding can be as large, but has left no mark; "
        "if the runtime is known to use it, declare it"
    )
    return replace(finding, pattern="; ".join(filter(None, [judgement.pattern, hint])))


def _absence(reading: Reading, output: str, step: int) -> Finding:
    nodes, message = reading.origin(output), "the dump lacks this output of the model"
    return Finding(Kind.VALUE, step, nodes, output, message, verdict=Verdict.INCONCLUSIVE)


def _to_add(reading: Reading, finding: Finding) -> list[str]:
    """The tensors that would settle a finding, or narrow its fault down."""
    tensors = reading.network.outputs
    piece = reading.judge.pieces.get(tensors[finding.tensor])
    if piece is None or finding.fits or NO_EVIDENCE in finding.message:
        return []
    return cuts_of(piece, tensors, has_fault=finding.verdict is Verdict.DISAGREE)


def _notes(fitted: FittedDump, unknown_nodes: Sequence[str]) -> Iterator[str]:
    if unknown_nodes:
        yield f"not judged, since twinfer lacks them: {', '.join(unknown_nodes)}"
    if fitted.unknown:
        yield f"skipped, since no tensor of the model is called so: {listed(fitted.unknown)}"
    if fitted.transposed:
        yield f"read with the channels at the other end: {listed(fitted.transposed)}"
