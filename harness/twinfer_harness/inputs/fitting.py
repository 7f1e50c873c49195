"""Decides which tensor each entry is, and makes the arrays that the model takes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from twinfer.api.arrays import as_input, require_input_names, shape_advice
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.network import Network, Signature
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.importers import ModelSource, read_model
from twinfer.importers.shapes import DeclaredShape, Open, resolve_shapes
from twinfer_harness.inputs import images
from twinfer_harness.inputs.raw import RawTensor
from twinfer_harness.inputs.reading import Entry
from twinfer_harness.inputs.settings import ImageSettings
from twinfer_harness.inputs.unknown_nodes import around_unknown_nodes
from twinfer_harness.system.text import listed


class Fitter:
    """Reads a model for the given files, which settle the dimensions that `shapes` leaves open.

    `notes` says what was done to each image and raw input.
    """

    def __init__(
        self,
        model: str,
        shapes: Mapping[str, Shape],
        settings: ImageSettings,
        signature: str | None = None,
    ) -> None:
        self._model: ModelSource = model
        self._shapes, self._settings = dict(shapes), settings
        self._signature = signature
        self._declared: Mapping[str, DeclaredShape] = {}
        self._inputs: dict[str, Entry] = {}
        self.notes: list[str] = []

    def inputs(self, entries: Sequence[Entry]) -> tuple[Network, dict[str, Array]]:
        def pick(names: Collection[str], signature: Signature) -> dict[str, Entry]:
            return _named(_resolved(entries, signature), names, "input")

        return self._fitted(pick)

    def dump(self, inputs: Sequence[Entry], dumped: Sequence[Entry]) -> dict[str, Array]:
        """Every array by its tensor's name. Only the inputs are converted to fit the model."""
        inputs, dumped = (list(map(_with_known_type, each)) for each in (inputs, dumped))
        named = {x.name or x.hint: x.value for x in dumped if isinstance(x.value, np.ndarray)}

        def read(model: ModelSource) -> dict[str, Array]:
            self._model = model
            return self._dump(inputs, dumped)

        return around_unknown_nodes(self._model, named, read)[0]

    def _dump(self, inputs: Sequence[Entry], dumped: Sequence[Entry]) -> dict[str, Array]:
        results: list[Entry] = []

        def pick(names: Collection[str], signature: Signature) -> dict[str, Entry]:
            entries = _resolved(dumped, signature)
            results.extend(entry for entry in entries if not _is_input(entry, names))
            others = (entry for entry in entries if _is_input(entry, names))
            named = _named([*_resolved(inputs, signature), *others], names, "input")
            if missing := [name for name in names if name not in named]:
                held = listed([*named, *(entry.name or entry.path.name for entry in results)])
                raise BindingError(
                    f"it lacks the model's inputs {listed(missing)}; it holds {held}"
                )
            return named

        network, arrays = self._fitted(pick)
        named = _named(results, network.model_outputs, "output")
        if any(isinstance(entry.value, RawTensor) for entry in named.values()):
            shapes = {name: array.shape for name, array in arrays.items()}
            network = read_model(
                self._model, shapes, every_tensor=True, signature=self._signature, inputs=arrays
            )
        for name, entry in named.items():
            if isinstance(entry.value, images.Picture):
                raise BindingError("an image can only be an input; give it with --input")
            if not isinstance(entry.value, RawTensor):
                arrays[name] = entry.value
            elif name in network.outputs:
                arrays[name] = entry.value.as_array(name, network.types[network.outputs[name]])
            else:
                arrays[name] = np.frombuffer(entry.value.content, np.uint8)
        return arrays

    def _fitted(
        self, pick: Callable[[Collection[str], Signature], dict[str, Entry]]
    ) -> tuple[Network, dict[str, Array]]:
        """`pick` finds the entry of each input, once it is told those that are required."""

        def choose_shapes(
            declared: Mapping[str, DeclaredShape], signature: Signature
        ) -> dict[str, Shape]:
            self._declared, self._shapes = declared, signature.unaliased(self._shapes)
            self._inputs = pick(
                [x for x in declared if x not in signature.optional_inputs], signature
            )
            fed = [x for x in declared if x in self._inputs or x not in signature.optional_inputs]
            require_input_names(self._inputs, fed)
            return self._shapes | {name: self._shape(name) for name in fed}

        def arrays(types: Mapping[str, TensorType]) -> dict[str, Array]:
            self.notes.clear()
            return {name: self._array(name, tensor) for name, tensor in types.items()}

        network = read_model(self._model, choose_shapes, signature=self._signature, inputs=arrays)
        return network, arrays({name: network.types[name] for name in network.inputs})

    def _shape(self, name: str) -> Shape:
        value, declared = self._inputs[name].value, self._declared[name]
        if name in self._shapes:
            return self._shapes[name]
        if isinstance(value, images.Picture):
            return images.shape_for(value, declared, self._settings)
        if isinstance(value, RawTensor):
            return resolve_shapes({name: declared}, {})[name]
        try:
            return resolve_shapes({name: declared}, {name: value.shape})[name]
        except ArgumentError as error:
            typical = (0 if isinstance(n, Open) else n for n in declared.dimensions or ())
            advice = shape_advice(value.shape, declared.default or tuple(typical))
            raise BindingError(f"{error}{advice}") from None

    def _array(self, name: str, tensor: TensorType) -> Array:
        entry, value = self._inputs[name], self._inputs[name].value
        if isinstance(value, RawTensor):
            self.notes.append(f"input {name!r}: {entry.path}, raw bytes, as {tensor}")
            return value.as_array(name, tensor)
        if not isinstance(value, images.Picture):
            return as_input(name, value, tensor)
        declared = DeclaredShape(tensor.shape) if name in self._shapes else self._declared[name]
        settings = images.settled(self._settings, declared, tensor)
        self.notes.append(f"input {name!r}: {entry.path}, {value}, to {tensor} with {settings}")
        return images.to_tensor(value, tensor, settings)


def _with_known_type(entry: Entry) -> Entry:
    """NumPy saves bfloat16 as two bytes of no type. float32 holds every such number."""
    if isinstance(entry.value, np.ndarray) and entry.value.dtype == np.dtype("V2"):
        return replace(entry, value=entry.value.view(ml_dtypes.bfloat16).astype(np.float32))
    return entry


def _resolved(entries: Sequence[Entry], signature: Signature) -> list[Entry]:
    """The entries, with the tensor's name on those that go by an alias or are optional."""
    tensors = {name: name for name in signature.optional_inputs}
    tensors |= {**signature.output_aliases, **signature.input_aliases}
    return [replace(x, name=tensors.get(x.name or x.hint, x.name)) for x in entries]


def _is_input(entry: Entry, names: Collection[str]) -> bool:
    return entry.side == "input" if entry.side else (entry.name or entry.hint) in names


def _named(entries: Sequence[Entry], names: Collection[str], side: str) -> dict[str, Entry]:
    """The entries by tensor. One that names none takes the only name left, or is refused."""
    named: dict[str, Entry] = {}
    nameless: list[Entry] = []
    for entry in (entry for entry in entries if entry.side in ("", side)):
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
