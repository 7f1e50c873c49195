"""Decides which tensor each entry is, and makes the arrays that the model takes."""

from collections.abc import Collection, Mapping, Sequence

from twinfer.arrays import as_input, require_input_names, shape_advice
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, Shape
from twinfer.importers import read_model
from twinfer.importers.shapes import DeclaredShape, OpenDimensionError
from twinfer_harness.input_files import images
from twinfer_harness.input_files.reading import Entry
from twinfer_harness.input_files.settings import ImageSettings
from twinfer_harness.text import listed


class Fitter:
    """The files settle whatever dimensions `shapes` leaves open.

    `notes` says what was done to each image.
    """

    def __init__(self, model: str, shapes: Mapping[str, Shape], settings: ImageSettings) -> None:
        self._model, self._shapes, self._settings = model, dict(shapes), settings
        self._network: Network | None = None
        self.notes: list[str] = []
        try:
            self._network = network = read_model(model, shapes)
        except OpenDimensionError as error:
            self._declared = dict(error.declared) | {x: DeclaredShape(shapes[x]) for x in shapes}
            self._samples = error.trial_shapes
        else:
            self._samples = {x: network.types[x].shape for x in network.inputs}
            self._declared = {x: DeclaredShape(tuple(s)) for x, s in self._samples.items()}

    def inputs(self, entries: Sequence[Entry]) -> tuple[Network, dict[str, Array]]:
        named = _named([e for e in entries if e.side != "output"], self._declared, "input")
        require_input_names(named, list(self._declared))
        return self._fitted(named)

    def dump(self, inputs: Sequence[Entry], dumped: Sequence[Entry]) -> dict[str, Array]:
        """What is not an input stays exactly as the other runtime gave it."""
        inputs = [entry for entry in inputs if entry.side != "output"]
        results: list[Entry] = []
        for entry in dumped:
            is_input = entry.side == "input" or (entry.name or entry.hint) in self._declared
            (inputs if is_input and entry.side != "output" else results).append(entry)
        named = _named(inputs, self._declared, "input")
        if missing := [name for name in self._declared if name not in named]:
            held = listed([*named, *(entry.name or entry.path.name for entry in results)])
            raise BindingError(f"it lacks the model's inputs {listed(missing)}; it holds {held}")
        require_input_names(named, list(self._declared))
        network, arrays = self._fitted(named)
        for name, entry in _named(results, network.outputs, "output").items():
            if isinstance(entry.value, images.Picture):
                raise BindingError("an image can only be an input; give it with --input")
            arrays[name] = entry.value
        return arrays

    def _fitted(self, named: Mapping[str, Entry]) -> tuple[Network, dict[str, Array]]:
        shapes = {name: self._shape(name, entry) for name, entry in named.items()} | self._shapes
        network = self._network
        if not network or any(network.types[name].shape != shapes[name] for name in named):
            try:
                network = read_model(self._model, shapes)
            except ArgumentError as error:
                advice = (shape_advice(shapes[x], tuple(s)) for x, s in self._samples.items())
                raise BindingError(f"{error}{next(filter(None, advice), '')}") from None
        return network, {name: self._array(name, named[name], network) for name in network.inputs}

    def _shape(self, name: str, entry: Entry) -> Shape:
        if isinstance(entry.value, images.Picture):
            return images.shape_for(entry.value, self._declared[name], self._settings)
        return entry.value.shape

    def _array(self, name: str, entry: Entry, network: Network) -> Array:
        value, declared, tensor = entry.value, self._declared[name], network.types[name]
        if not isinstance(value, images.Picture):
            return as_input(name, value, tensor)
        settings = images.settled(self._settings, declared, tensor)
        self.notes.append(f"input {name!r}: {entry.path}, {value}, to {tensor} with {settings}")
        return images.to_tensor(value, tensor, settings)


def _named(entries: Sequence[Entry], names: Collection[str], side: str) -> dict[str, Entry]:
    """A file that names no tensor is the one that is left. Nothing else is guessed."""
    named: dict[str, Entry] = {}
    nameless = []
    for entry in entries:
        name = _name(entry, list(names), side)
        if name is None:
            nameless.append(entry)
        elif named.setdefault(name, entry) is not entry:
            raise BindingError(f"{named[name].path} and {entry.path} both give {name!r}")
    left = [name for name in names if name not in named]
    if nameless and (len(nameless), len(left)) != (1, 1):
        path = nameless[0].path
        raise BindingError(f"say which {side} {path} is, as NAME={path}; there are {list(names)}")
    return named | dict(zip(left, nameless))


def _name(entry: Entry, names: Sequence[str], side: str) -> str | None:
    if entry.name is not None:
        return entry.name
    if entry.hint in names:
        return entry.hint
    if entry.side and entry.position >= len(names):
        raise BindingError(f"there is a {entry.path.name}, but only {len(names)} {side}(s)")
    return names[entry.position] if entry.side else None
