"""Calls that follow one another, such as a decoder's, with the cache carried between them."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from twinfer.api.arrays import as_array, require_input_names
from twinfer.api.compiled import out_of_memory
from twinfer.api.lengths.banks import Resident
from twinfer.api.lengths.caches import CacheMemory
from twinfer.api.lengths.padded import PaddedCall
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.network import updated
from twinfer.graph.types import Array, Shape
from twinfer.importers.lengths.served import PAST
from twinfer.importers.shapes import DeclaredShape, Open

_Run: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Array]]
_Prepare: TypeAlias = Callable[[Mapping[str, Shape]], PaddedCall | None]
"""Gives the call for inputs of these shapes, if the model follows their lengths."""

_PAST_PREFIXES = (f"{PAST}_key_values", PAST)


class SequenceRun:
    """Made by `Model.sequence`. It keeps the outputs that the next call takes as inputs.

    Each sequence has a cache of its own, so several may run at once on one model.
    """

    def __init__(
        self,
        run: _Run,
        prepare: _Prepare,
        declared: Mapping[str, DeclaredShape],
        carry: Mapping[str, str] | None,
        variables: Mapping[str, Array],
    ) -> None:
        self._run, self._prepare, self._declared = run, prepare, declared
        self._carry = by_convention(declared) if carry is None else dict(carry)
        """The output that each carried input takes."""
        self._carry |= {name: updated(name) for name in variables}
        self._is_guessed = carry is None
        self._held: dict[str, Array | Resident] = dict(variables)
        self._memory = CacheMemory()
        self._lock = threading.Lock()
        for name in self._carry.keys() - declared.keys():
            raise ArgumentError(f"carry names {name!r}, which is not one of {list(declared)}")
        if len(set(self._carry.values())) < len(self._carry):
            raise ArgumentError("carry gives one output to several inputs")
        if not self._carry:
            raise ArgumentError(
                "no input's name starts with 'past'; give carry={input name: output name}"
            )

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs that are not carried. After an error, the cache is as it was.

        A carried input that is given replaces the kept one. At first, one that is not is empty.
        """
        if not isinstance(inputs, Mapping):
            raise BindingError("inputs are a dictionary of arrays under the model's names")
        with self._lock:
            given = {**self._held, **inputs}
            empty = {name: self._empty(name, inputs) for name in self._carry.keys() - given.keys()}
            outputs, held, memory = self._advance(given | empty)
            for name, source in self._carry.items():
                if name in held and name not in empty:
                    continue
                if source in outputs:
                    held[name] = outputs[source]
                elif not self._is_guessed:
                    raise ArgumentError(f"carry names {source!r}, which is not an output")
                elif name in empty:
                    raise BindingError(f"input {name!r} is missing, and no output is {source!r}")
                else:
                    held[name] = np.array(inputs[name]) if name in inputs else given[name]
            self._held, self._memory = held, memory
            carried = set(self._carry.values())
            return {name: y for name, y in outputs.items() if name not in carried}

    @property
    def cache(self) -> dict[str, Array]:
        """A copy of what the next call will take for each carried input."""
        with self._lock:
            return {name: np.array(_on_host(x)) for name, x in self._held.items()}

    @property
    def residents(self) -> dict[str, Resident]:
        """Where the carried inputs lie that are in working memory."""
        return {name: x for name, x in self._held.items() if isinstance(x, Resident)}

    def _advance(
        self, inputs: Mapping[str, Any]
    ) -> tuple[dict[str, Array], dict[str, Array | Resident], CacheMemory]:
        """The outputs that reach the host, the inputs that stay resident, and their memory."""
        shapes = {
            name: x.shape if isinstance(x, Resident) else as_array(name, x).shape
            for name, x in inputs.items()
        }
        call = self._prepare(shapes)
        if call is None or not (kept := self._kept(call)):
            return self._run({name: _on_host(x) for name, x in inputs.items()}), {}, CacheMemory()
        require_input_names(inputs, list(call.shapes))
        try:
            outputs, held, memory = self._memory.run(call, inputs, kept)
        except MemoryError as error:
            raise out_of_memory("running the model", error) from None
        return outputs, dict(held), memory

    def _kept(self, call: PaddedCall) -> list[str]:
        """The inputs that stay in working memory. None does unless every cache is carried."""
        padding, able = call.padding, call.model.optimized.signature.kept
        if any(self._carry.get(x.input) != name for name, x in padding.caches.items()):
            return []
        return [
            name
            for name, source in self._carry.items()
            if source in padding.caches
            or (self._is_guessed and name in able and source not in padding.outputs)
        ]

    def _empty(self, name: str, inputs: Mapping[str, Any]) -> Array:
        """A cache of no length. Its first open axis is the batch, if it has another."""
        dimensions = self._declared[name].dimensions or ()
        open_axes = [axis for axis, x in enumerate(dimensions) if isinstance(x, Open)]
        if len(open_axes) not in (1, 2):
            raise BindingError(f"input {name!r} is {self._declared[name]}: give its first value")
        shapes = (as_array(other, x).shape for other, x in inputs.items())
        batch = next((shape[0] for shape in shapes if len(shape) > 1), 1)
        shape = [batch if isinstance(x, Open) else x for x in dimensions]
        shape[open_axes[-1]] = 0
        return np.empty(shape)


def _on_host(value: Any) -> Any:
    return value.read() if isinstance(value, Resident) else value


def by_convention(declared: Mapping[str, DeclaredShape]) -> dict[str, str]:
    """`past_key_values.0.key` takes `present.0.key`, and `past_0` takes `present_0`."""
    return {
        name: "present" + name.removeprefix(prefix)
        for prefix in reversed(_PAST_PREFIXES)
        for name in declared
        if name.startswith(prefix)
    }
