"""The network that `model.run` uses where it follows a model's lengths, and inputs for it."""

import contextlib
from collections.abc import Mapping

import numpy as np

from twinfer.api.lengths.padded import padded_inputs
from twinfer.errors import ArgumentError
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Array, Shape
from twinfer.importers.lengths.padding import read_padded
from twinfer.importers.lengths.served import Padding
from twinfer.importers.limits import default_limits
from twinfer.importers.shapes import DeclaredShape, Shapes
from twinfer.importers.sources import ModelSource, Reader, open_model
from twinfer.tensors.storage import POISON


class _ToldError(Exception):
    """Ends an import once it has told what the model declares."""


def declared_shapes(read: Reader) -> dict[str, DeclaredShape]:
    declared: dict[str, DeclaredShape] = {}

    def note(found: Mapping[str, DeclaredShape], signature: Signature) -> Shapes:
        declared.update((x, found[x]) for x in found if x not in signature.optional_inputs)
        raise _ToldError

    with contextlib.suppress(_ToldError):
        read(note)
    return declared


def padded_case(
    model: ModelSource, inputs: Mapping[str, Array], signature: str | None = None
) -> tuple[Network, dict[str, Array]]:
    """The padded network that serves `inputs`, and its inputs. A cache's spare room is poisoned."""
    read, shapes = open_model(model, signature=signature), {x: inputs[x].shape for x in inputs}
    read(shapes)  # It names any fault of the shapes, which the padded import would not.
    network, padding = padded_network(read, shapes)
    return network, poisoned_inputs(network, padding, inputs)


def padded_network(read: Reader, shapes: Mapping[str, Shape]) -> tuple[Network, Padding]:
    declared = {name: DeclaredShape(shape) for name, shape in shapes.items()}
    found = read_padded(read, declared | declared_shapes(read), shapes, default_limits())
    if found is None:
        raise ArgumentError("the model has no length that a run on these shapes would follow")
    return found


def poisoned_inputs(
    network: Network, padding: Padding, inputs: Mapping[str, Array]
) -> dict[str, Array]:
    shapes = {name: x.shape for name, x in inputs.items()}
    copies = {name: np.array(x) for name, x in inputs.items()}
    padded = padded_inputs(padding, network.types, copies, padding.pattern.given(shapes))
    caches = {cache.input for cache in padding.caches.values()}
    for name in network.signature.kept & inputs.keys():
        live = np.array(padded[name][corner(shapes[name])])
        room = network.types[name].shape
        # A step may read such an input before any mask, and one that sees only NaN shows nothing.
        halfway = tuple((used + whole + 1) // 2 for used, whole in zip(live.shape, room))
        poisoned = poison(room if name in caches else halfway, live)
        padded[name] = np.zeros(room, live.dtype)
        padded[name][corner(poisoned.shape)] = poisoned
    return padded


def poison(shape: Shape, live: Array) -> Array:
    """An array of `shape` with `live` in its first corner, and poison around that."""
    whole = np.empty(shape, live.dtype)
    whole.view(np.uint8)[...] = 1 if whole.dtype == bool else POISON
    whole[corner(live.shape)] = live
    return whole


def corner(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
