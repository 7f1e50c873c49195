"""Inputs that carry a shape, axes or another attribute, for callers that specialise on them."""

from collections.abc import Mapping

from twinfer.graph.types import Array, TensorType

_LONGEST_ATTRIBUTE = 64


class UndeterminedError(Exception):
    """The import waits for the shape or the elements of an input."""


class Arguments:
    """The arrays of one call, which an import may consult wherever it needs an attribute.

    A consulted input stays an input, so whatever reads it as data does so at run time. The
    network holds for any call that agrees on the shapes and on `consulted`.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self.consulted: dict[str, Array] = {}

    def consult(self, inputs: Mapping[str, TensorType]) -> dict[str, Array] | None:
        """The elements of `inputs`, or None if one is more than a short list, and so is data."""
        if any(x.rank > 1 or x.size > _LONGEST_ATTRIBUTE for x in inputs.values()):
            return None
        if not inputs.keys() <= self._arrays.keys():
            raise UndeterminedError
        elements = {name: self._arrays[name].copy() for name in inputs}
        self.consulted |= elements
        return elements
