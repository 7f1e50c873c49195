"""The owner of a model's weights, which keeps one copy for all its shapes and runs."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from twinfer.graph.types import Array

_Form = TypeVar("_Form")


@dataclass(eq=False)
class _Copy:
    value: Any
    size: int


class Weights:
    """The weights that one compiled network holds, in every form that it needs.

    Those made with `relative` share each copy with it, for as long as either is alive.
    """

    def __init__(self, relative: "Weights | None" = None) -> None:
        self._known: WeakValueDictionary[Hashable, _Copy] = (
            relative._known if relative else WeakValueDictionary()
        )
        self._held: set[_Copy] = set()

    def share(self, array: Array, place: Hashable, make: Callable[[Array], _Form]) -> _Form:
        """`make(array)`, or what an equal array was already made into for `place`.

        `place` tells apart the forms of one array, such as its copies on two devices.
        """
        digest = hashlib.sha256(np.ravel(array).view(np.uint8).data).digest()
        key = place, array.dtype, array.shape, digest
        copy = self._known.get(key)
        if copy is None:
            copy = self._known[key] = _Copy(make(array), array.nbytes)
        self._held.add(copy)
        value: _Form = copy.value
        return value


def bytes_held(holders: Iterable[Weights]) -> int:
    """The size of all that these hold, with each shared copy counted once."""
    return sum(copy.size for copy in {copy for holder in holders for copy in holder._held})
