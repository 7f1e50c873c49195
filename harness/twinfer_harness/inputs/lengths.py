"""The network that `model.run` uses where it follows a model's lengths, and inputs for it."""

from collections.abc import Mapping

import numpy as np

from twinfer.api.lengths.padded import padded_inputs
from twinfer.errors import ArgumentError
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Array
from twinfer.importers.lengths.padding import read_padded
from twinfer.importers.limits import default_limits
from twinfer.importers.shapes import DeclaredShape, Shapes
from twinfer.importers.sources import ModelSource, open_model


def padded_case(
    model: ModelSource, inputs: Mapping[str, Array], signature: str | None = None
) -> tuple[Network, dict[str, Array]]:
    """The padded network that serves `inputs`, and its inputs. A cache's spare room is poisoned."""
    read, shapes = open_model(model, signature=signature), {x: inputs[x].shape for x in inputs}
    declared: dict[str, DeclaredShape] = {}

    def note(found: Mapping[str, DeclaredShape], signature: Signature) -> Shapes:
        declared.update(found)
        return shapes

    read(note)
    found = read_padded(read, declared, shapes, default_limits())
    if found is None:
        raise ArgumentError("the model has no length that a run on these shapes would follow")
    network, padding = found
    copies = {name: np.array(x) for name, x in inputs.items()}
    padded = padded_inputs(padding, network.types, copies, padding.match(shapes) or ())
    for name in (cache.input for cache in padding.caches.values()):
        whole = padded[name]
        whole.view(np.uint8)[...] = 1 if whole.dtype == bool else 0xFF
        whole[tuple(map(slice, shapes[name]))] = inputs[name]
    return network, padded
