"""The inputs of one call, for a model whose graph depends on what they hold.

A shape, a condition or a count of trips may be computed at run time. The import then takes the
value that it has in this call, and the network holds for any call in which it is the same.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import TypeAlias

import numpy as np

from twinfer.errors import BindingError, OperandError, UnsupportedError
from twinfer.graph.network import Node
from twinfer.graph.ops import Op
from twinfer.graph.small_types import as_held
from twinfer.graph.types import Array, TensorType

InputSource: TypeAlias = (
    Mapping[str, Array] | Callable[[Mapping[str, TensorType]], Mapping[str, Array]]
)
"""The arrays, or a function that makes them once it is told the types of the inputs."""

LONGEST_ATTRIBUTE = 64
"""A tensor with more elements is data, and no graph is specialised on it."""
_LARGEST_KEPT = 2**20
"""The bytes of a computed tensor that is kept, in case the import asks for more that follow it."""


class NeedsInputsError(UnsupportedError):
    """The model cannot be imported without the elements of its inputs."""


class UndeterminedError(Exception):
    """The import waits for the shape or the elements of an input."""


class Arguments:
    """What one import may ask of a call.

    `found` holds the bytes that a backend computed for the first of the import's assumptions. The
    others are predicted with the reference's operators, and the backend confirms them as it runs.

    With `counted`, whole numbers are not assumed but followed, as lengths. It takes the name of
    the output that will hold some, and their present values.
    """

    def __init__(
        self,
        inputs: InputSource,
        found: Sequence[bytes] = (),
        counted: Callable[[str, Sequence[int]], Sequence[int]] | None = None,
    ) -> None:
        self._inputs = inputs
        self.found, self.counted = found, counted
        self._values: dict[str, Array] = {}

    @property
    def is_empty(self) -> bool:
        return not self._inputs

    def given(self, name: str, declared: TensorType) -> Array | None:
        """The elements that the caller has for a tensor of the model, if any."""
        if callable(self._inputs) or name not in self._inputs:
            return None
        array = as_held(np.asarray(self._inputs[name]))
        if array.shape != declared.shape or array.dtype.kind != declared.dtype.kind:
            given = TensorType(array.shape, array.dtype)
            raise BindingError(f"{name!r} must be {declared}, but it is {given}")
        return array.astype(declared.dtype, copy=False)

    def inputs(self, types: Mapping[str, TensorType]) -> dict[str, Array]:
        """The elements of all the inputs."""
        if callable(self._inputs):
            self._inputs = self._inputs(types)
        arrays = {name: self.given(name, declared) for name, declared in types.items()}
        if missing := [name for name, array in arrays.items() if array is None]:
            if self.is_empty:
                raise UndeterminedError
            raise BindingError(f"input {missing[0]!r} is missing")
        return {name: array for name, array in arrays.items() if array is not None}

    def predict(
        self,
        tensor: str,
        nodes: Sequence[Node],
        positions: Mapping[str, int],
        known: MutableMapping[str, Array],
        evaluate: Callable[[Op, Sequence[Array]], Sequence[Array]],
    ) -> Array:
        """The elements of `tensor`, which `nodes` compute from the `known` tensors.

        `positions` says which of the nodes gives each tensor.
        """
        values = ChainMap[str, Array]({}, known, self._values)
        needed, waiting = set[int](), [tensor]
        while waiting:
            name = waiting.pop()
            if name not in values and positions[name] not in needed:
                needed.add(positions[name])
                waiting += nodes[positions[name]].inputs
        ancestors = [nodes[at] for at in sorted(needed)]
        last_readers = {name: node for node in ancestors for name in node.inputs}
        for node in ancestors:
            try:
                results = evaluate(node.op, [values[name] for name in node.inputs])
            except OperandError as error:
                raise error.at(node.origin) from None
            for name, y in zip(node.outputs, results):
                (self._values if y.nbytes <= _LARGEST_KEPT else values)[name] = y
            for name in node.inputs:
                if last_readers[name] is node:
                    values.pop(name, None)
        return values[tensor]
