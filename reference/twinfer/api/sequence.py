"""Calls that follow one another, such as a decoder's, with the cache carried between them."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from twinfer.api.arrays import as_array
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.types import Array
from twinfer.importers.shapes import DeclaredShape, Open

_Run: TypeAlias = Callable[[Mapping[str, Any], Collection[str]], dict[str, Array]]
"""Runs the model on some inputs, and may use up the arrays of those that are named."""

_PAST_PREFIXES = ("past_key_values", "past")


class SequenceRun:
    """Made by `Model.sequence`. It keeps the outputs that the next call takes as inputs.

    Each sequence has a cache of its own, so several may run at once on one model.
    """

    def __init__(
        self, run: _Run, declared: Mapping[str, DeclaredShape], carry: Mapping[str, str] | None
    ) -> None:
        self._run, self._declared = run, declared
        self._carry = _by_convention(declared) if carry is None else dict(carry)
        """The output that each carried input takes."""
        self._is_guessed = carry is None
        self._held: dict[str, Array] = {}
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
            outputs = self._run(given | empty, self._held.keys() - inputs.keys())
            for name, source in self._carry.items():
                if source in outputs:
                    self._held[name] = outputs[source]
                elif not self._is_guessed:
                    raise ArgumentError(f"carry names {source!r}, which is not an output")
                elif name in inputs:
                    self._held[name] = np.array(inputs[name])
                elif name in empty:
                    raise BindingError(f"input {name!r} is missing, and no output is {source!r}")
            carried = set(self._carry.values())
            return {name: y for name, y in outputs.items() if name not in carried}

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


def _by_convention(declared: Mapping[str, DeclaredShape]) -> dict[str, str]:
    """`past_key_values.0.key` takes `present.0.key`, and `past_0` takes `present_0`."""
    return {
        name: "present" + name.removeprefix(prefix)
        for prefix in reversed(_PAST_PREFIXES)
        for name in declared
        if name.startswith(prefix)
    }
