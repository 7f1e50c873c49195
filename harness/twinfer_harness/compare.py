"""The value diff for tensors that another runtime dumped, under the model's own names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, TensorType
from twinfer.importers import ModelSource, read_model
from twinfer.importers.shapes import OpenDimensionError, Shapes
from twinfer.importers.sources import is_tflite
from twinfer_harness.diffs.values.peer import PeerJudge
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.system.text import NAMES_SHOWN, listed
from twinfer_harness.verdict import Verdict


@dataclass(frozen=True)
class DumpResult:
    """A step is a position in `judgements`, which are in a topological order."""

    findings: list[Finding]
    """Earliest first, with those that disagree before those that are inconclusive."""
    judgements: list[Judgement]
    tensors_to_add: list[str]
    """What a dump should also hold, to settle the findings that are inconclusive."""

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict if self.findings else Verdict.AGREE


def compare(
    model: ModelSource,
    dump: Mapping[str, Array],
    shapes: Shapes | None = None,
    *,
    any_rounding: bool = False,
) -> DumpResult:
    """Judge each tensor of `dump` from the nearest earlier ones that it holds.

    Raises `BindingError` or `ArgumentError` if the dump does not fit the model, or holds nothing
    that the model computes.
    """
    outputs, network = _read(model, dump, shapes or {})
    _require_fit(network, dump)
    tensors = network.outputs
    judged = _in_order(network, dump, outputs)
    if not any(name in outputs or tensors[name] in network.producers for name in judged):
        raise BindingError(f"there is nothing to judge; add the outputs {listed(outputs)}")

    inputs = {name: dump[name] for name in network.inputs}
    judge = PeerJudge(network, inputs, any_rounding, may_clamp=is_tflite(model))
    judgements: list[Judgement] = []
    findings, to_add = [], []
    for name in judged:
        judgement, wanted = judge.judge(tensors[name], dump[name], tensors)
        if tensors[name] in network.constants and name not in outputs:
            if judgement.verdict is Verdict.AGREE:
                continue
            count = f"{judgement.failures:,} of {judgement.elements:,}"
            judgement = replace(judgement, reason=f"{count} elements are not the model's constant")
        if judgement.verdict is not Verdict.AGREE:
            details = (judgement.reason, judgement.worst, judgement.verdict, judgement.pattern)
            findings.append(Finding(Kind.VALUE, len(judgements), judgement.nodes, name, *details))
        judgements.append(replace(judgement, tensor=name))
        to_add += wanted
    missing = [name for name in outputs if name not in dump]
    findings += [_absence(network, name, len(judgements)) for name in missing]
    findings.sort(key=lambda finding: finding.verdict is not Verdict.DISAGREE)
    return DumpResult(findings, judgements, list(dict.fromkeys([*to_add, *missing])))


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
        return network.model_outputs, read_model(model, shapes, every_tensor=True, inputs=dump)
    except ArgumentError as error:
        raise BindingError(str(error)) from None


def _require_inputs(inputs: Collection[str], dump: Mapping[str, Array]) -> None:
    if missing := [name for name in inputs if name not in dump]:
        raise BindingError(
            f"it lacks the model's inputs {listed(missing)}; it holds {listed(dump)}"
        )


def _require_fit(network: Network, dump: Mapping[str, Array]) -> None:
    faults = []
    for name, array in dump.items():
        if name in network.outputs:
            declared = network.types[network.outputs[name]]
            if (array.shape, array.dtype) != (declared.shape, declared.dtype):
                faults.append(f"{name!r} is {TensorType(array.shape, array.dtype)}, not {declared}")
    if len(faults) > NAMES_SHOWN:
        faults[NAMES_SHOWN:] = [f"{len(faults) - NAMES_SHOWN} more have a wrong shape or type"]
    if unknown := [name for name in dump if name not in network.outputs]:
        faults.insert(0, f"no tensor of the model is called {listed(unknown)}")
    if faults:
        raise BindingError("\n  ".join(faults))


def _in_order(network: Network, dump: Mapping[str, Array], outputs: Collection[str]) -> list[str]:
    """The names to judge: each tensor under its own name, then under any that alias it."""
    positions = {tensor: position for position, tensor in enumerate(network.producers)}
    return sorted(
        (name for name in dump if name not in network.inputs or name in outputs),
        key=lambda name: (positions.get(network.outputs[name], -1), network.outputs[name] != name),
    )


def _absence(network: Network, output: str, step: int) -> Finding:
    producer = network.producers.get(network.outputs[output])
    nodes, message = producer.origin if producer else (), "the dump lacks this output of the model"
    return Finding(Kind.VALUE, step, nodes, output, message, verdict=Verdict.INCONCLUSIVE)
