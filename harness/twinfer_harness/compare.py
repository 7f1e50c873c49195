"""The value diff for tensors that another runtime dumped, under the model's own names."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.loops import unrolled
from twinfer.graph.network import Derivation, Network
from twinfer.graph.types import Array
from twinfer.importers import ModelSource, read_model
from twinfer.importers.shapes import OpenDimensionError, Shapes
from twinfer.importers.sources import is_tflite
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.diffs.values.dumps.cuts import cuts_of
from twinfer_harness.diffs.values.evidence import NO_EVIDENCE
from twinfer_harness.diffs.values.sampling.fits import Fit
from twinfer_harness.inputs.dumps import FittedDump, fit_dump
from twinfer_harness.inputs.unknown_nodes import around_unknown_nodes
from twinfer_harness.results.arithmetic import FORMATS, Arithmetic, arithmetic_named
from twinfer_harness.results.findings import Finding, Kind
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
    declared = None if arithmetic is None else arithmetic_named(arithmetic)
    (outputs, network), unknown_nodes = around_unknown_nodes(
        model, dump, lambda source: _read(source, dump, shapes or {})
    )
    fitted, tensors = fit_dump(network, dump), network.outputs
    judged = _in_order(network, [*fitted.arrays, *fitted.misshapen], outputs)
    if not any(name in outputs or tensors[name] in network.producers for name in judged):
        strangers = f"no tensor is called {listed(fitted.unknown)}, so " if fitted.unknown else ""
        raise BindingError(
            f"{strangers}there is nothing to judge; add the outputs {listed(outputs)}"
        )

    declared = replace(
        declared or _of_types(network, outputs),
        any_rounding=any_rounding,
        approximates=True,
        may_clamp=is_tflite(model),
        fuses=True,
    )
    dumped: dict[str, Array] = {}
    for name in filter(fitted.arrays.__contains__, judged):
        dumped.setdefault(tensors[name], fitted.arrays[name])
    inputs = {name: fitted.arrays[name] for name in network.inputs}
    judge = ValueJudge(network, inputs, declared, dumped, progress)
    judgements = list(_judged(judge, network, fitted, judged, outputs))
    fits = _fits(judge, network, judgements)
    findings = [
        _finding(step, judgement, fits.get(step))
        for step, judgement in enumerate(judgements)
        if judgement.verdict is not Verdict.AGREE
    ]
    missing = [name for name in outputs if name not in dump]
    findings += [_absence(network, name, len(judgements)) for name in missing]
    findings.sort(key=lambda finding: (finding.verdict is not Verdict.DISAGREE, bool(finding.fits)))
    to_add = [
        name
        for finding in findings
        if not finding.fits and NO_EVIDENCE not in finding.message
        if finding.tensor in fitted.arrays and (piece := judge.pieces.get(tensors[finding.tensor]))
        for name in cuts_of(piece, tensors, has_fault=finding.verdict is Verdict.DISAGREE)
    ]
    return DumpResult(
        findings,
        judgements,
        list(dict.fromkeys([*to_add, *missing])),
        declared.name,
        _coarsest(list(fits.values())),
        list(_notes(fitted, unknown_nodes)),
    )


def _read(
    model: ModelSource, dump: Mapping[str, Array], shapes: Shapes
) -> tuple[list[str], Network]:
    """The model's outputs, and a network that has every tensor of the model as an output."""
    try:
        network = read_model(model, shapes, inputs=dump)
    except OpenDimensionError as error:
        _require_inputs(error.trial_shapes, dump)
        shapes = {**{name: dump[name].shape for name in error.trial_shapes}, **shapes}
        network = read_model(model, shapes, inputs=dump)
    _require_inputs(network.inputs, dump)
    if missing := [name for name in network.signature.random_tensors if name not in dump]:
        raise BindingError(
            f"it lacks the random tensors {listed(missing)}, which no judge can know"
        )
    shapes = {**{name: dump[name].shape for name in network.inputs}, **shapes}
    try:
        whole = read_model(model, shapes, every_tensor=True, inputs=dump)
        return network.model_outputs, unrolled(whole)
    except ArgumentError as error:
        raise BindingError(str(error)) from None


def _require_inputs(inputs: Collection[str], dump: Mapping[str, Array]) -> None:
    if missing := [name for name in inputs if name not in dump]:
        raise BindingError(
            f"it lacks the model's inputs {listed(missing)}; it holds {listed(dump)}"
        )


def _in_order(network: Network, dump: Collection[str], outputs: Collection[str]) -> list[str]:
    """The names to judge: each tensor under its own name, then under any that alias it."""
    positions = {tensor: position for position, tensor in enumerate(network.producers)}
    return sorted(
        (name for name in dump if name not in network.inputs or name in outputs),
        key=lambda name: (positions.get(network.outputs[name], -1), network.outputs[name] != name),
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


def _judged(
    judge: ValueJudge,
    network: Network,
    fitted: FittedDump,
    names: Sequence[str],
    outputs: Collection[str],
) -> Iterator[Judgement]:
    """A constant that is as the model has it gets no judgement, since nothing computed it."""
    for name in names:
        tensor = network.outputs[name]
        if name in fitted.misshapen:
            shapes = f"{list(fitted.misshapen[name])}, not {list(network.types[tensor].shape)}"
            yield Judgement(
                name, _origin(network, name), Verdict.DISAGREE, f"its shape is {shapes}"
            )
            continue
        (judgement,) = judge.step([(Derivation(tensor), fitted.arrays[name])])
        judgement = replace(judgement, tensor=name)
        if tensor not in network.constants or name in outputs:
            yield judgement
        elif judgement.verdict is not Verdict.AGREE:
            count = f"{judgement.failures:,} of {judgement.elements:,}"
            yield replace(judgement, reason=f"{count} elements are not the model's constant")


def _fits(
    judge: ValueJudge, network: Network, judgements: Sequence[Judgement]
) -> dict[int, Fit | None]:
    """By the step of each disagreement. The largest tensors, which show the most, go first."""
    steps = [step for step, each in enumerate(judgements) if each.verdict is Verdict.DISAGREE]
    fits: dict[int, Fit | None] = dict.fromkeys(steps)
    established: list[Arithmetic] = []
    for step in sorted(steps, key=lambda step: -judgements[step].elements):
        if judgements[step].elements:
            fit = fits[step] = judge.fit(network.outputs[judgements[step].tensor], established)
            if fit and fit.has_marks and fit.arithmetic not in established:
                established.append(fit.arithmetic)
    return fits


def _coarsest(fits: Sequence[Fit | None]) -> str | None:
    found = [fit.arithmetic for fit in fits if fit and fit.has_marks]
    if not found or len(found) < len(fits):
        return None
    return min(found, key=lambda x: (x.factors.bits, x.stores.bits, x.sums.bits, -x.winograd)).name


def _finding(step: int, judgement: Judgement, fit: Fit | None) -> Finding:
    """An arithmetic that fits says more than a pattern does."""
    finding = Finding(
        *(Kind.VALUE, step, judgement.nodes, judgement.tensor),
        *(judgement.reason, judgement.worst, judgement.verdict),
    )
    if fit and fit.has_marks:
        return replace(finding, fits=fit.arithmetic.name)
    hint = (
        fit and f"{fit.arithmetic.name} rounding can be as large, but has left no mark of its own"
    )
    return replace(finding, pattern="; ".join(filter(None, [judgement.pattern, hint])))


def _absence(network: Network, output: str, step: int) -> Finding:
    nodes, message = _origin(network, output), "the dump lacks this output of the model"
    return Finding(Kind.VALUE, step, nodes, output, message, verdict=Verdict.INCONCLUSIVE)


def _origin(network: Network, name: str) -> tuple[str, ...]:
    producer = network.producers.get(network.outputs[name])
    return producer.origin if producer else ()


def _notes(fitted: FittedDump, unknown_nodes: Sequence[str]) -> Iterator[str]:
    if unknown_nodes:
        yield f"not judged, since twinfer lacks them: {', '.join(unknown_nodes)}"
    if fitted.unknown:
        yield f"skipped, since no tensor of the model is called so: {listed(fitted.unknown)}"
    if fitted.transposed:
        yield f"read with the channels at the other end: {listed(fitted.transposed)}"
