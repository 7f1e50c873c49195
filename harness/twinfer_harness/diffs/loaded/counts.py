"""The padded network that `model.run` uses where a length depends on data."""

from collections.abc import Mapping
from dataclasses import replace

from twinfer.api.model import Model
from twinfer.graph.types import Array
from twinfer.importers.lengths.padding import read_padded
from twinfer.importers.limits import default_limits
from twinfer.importers.shapes import DeclaredShape
from twinfer.importers.sources import Reader
from twinfer_harness.diffs.loaded.judged import Check, have_same_bits
from twinfer_harness.inputs.lengths import corner, declared_shapes, poisoned_inputs
from twinfer_harness.results.result import Result
from twinfer_harness.verdict import Verdict


def with_counted_run(
    exact: Result, model: Model, read: Reader, inputs: Mapping[str, Array], check: Check
) -> Result:
    """The `exact` network's result, unless that of the padded one is worse."""
    shapes = {name: x.shape for name, x in inputs.items()}
    declared = {x: DeclaredShape(shape) for x, shape in shapes.items()} | declared_shapes(read)
    found = read_padded(read, declared, shapes, default_limits(), lambda types: inputs)
    if found is None:
        return exact
    network, padding = found
    judged = check(network, poisoned_inputs(network, padding, inputs))
    result = judged.result
    if judged.is_sound and (values := padding.holds(shapes | padding.counts(judged.outputs))):
        outputs, message = (
            model.run(inputs),
            "the loaded model gives other bits than the traced run",
        )
        live = {x: [n.value(values) for n in shape] for x, shape in padding.outputs.items()}
        cut = {name: judged.outputs[name][corner(tuple(shape))] for name, shape in live.items()}
        faults = [(name, message) for name in cut if not have_same_bits(outputs[name], cut[name])]
        result = judged.with_run("loaded", faults)
    if result.verdict in (Verdict.AGREE, exact.verdict):
        return replace(exact, runs=(*exact.runs, "padded"))
    where = "with its lengths padded, "
    return replace(
        result, findings=[replace(x, message=where + x.message) for x in result.findings]
    )
