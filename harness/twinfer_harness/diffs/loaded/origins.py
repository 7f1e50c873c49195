"""Checks a network, and then the model that a user would load in its place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from twinfer.api.model import Model
from twinfer.api.stored.models import ModelCache
from twinfer.backends.base import Backend
from twinfer.compiler.options import Options
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.importers.shapes import Shapes
from twinfer.importers.sources import ModelSource, is_zoo_name, open_model
from twinfer_harness.diffs.loaded.cached import with_cached_run
from twinfer_harness.diffs.loaded.counts import with_counted_run
from twinfer_harness.diffs.loaded.judged import Check
from twinfer_harness.diffs.loaded.sequences import Script, check_sequence
from twinfer_harness.results.result import Result


@dataclass(frozen=True)
class Origin:
    source: ModelSource
    signature: str | None = None
    script: Script | None = None
    """With one, the model follows its lengths, and these calls take the network's place."""


def check_loaded(
    origin: Origin,
    network: Network,
    inputs: Mapping[str, Array] | None,
    backends: Sequence[Backend],
    options: Options,
    check: Check,
) -> Result:
    def load(shapes: Shapes | None) -> Model:
        given = origin.source, shapes, backends, None, options.precision
        return Model(*given, signature=origin.signature, options=options)

    if origin.script:
        read = open_model(origin.source, signature=origin.signature)
        return check_sequence(load(None), read, origin.script, check)
    judged = check(network, inputs)
    if network.signature.assumptions and inputs is not None and judged.is_sound:
        read = open_model(origin.source, signature=origin.signature)
        return with_counted_run(judged.result, load(None), read, inputs, check)
    is_cached = len(backends) == 1 and ModelCache().limit and backends[0].cache_identity()
    if inputs is None or is_zoo_name(origin.source) or not (is_cached and judged.is_sound):
        return judged.result
    shapes = {name: network.types[name].shape for name in network.inputs}
    return with_cached_run(judged, lambda: load(shapes), inputs)
