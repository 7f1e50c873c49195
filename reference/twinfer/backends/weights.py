"""The owner of a model's weights, which keeps one copy for all its shapes and runs."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from twinfer.graph.types import Array

_Form = TypeVar("_Form")


_LARGE = 2**18
"""The bytes of an array after which `Weights.release` is called."""


class Digested(np.ndarray[Any, Any]):
    """An array whose digest is known, so that sharing it reads none of it."""

    digest: str | None = None
    """A view on it has none."""


def digest_of(array: Array) -> str:
    known = array.digest if isinstance(array, Digested) else None
    return known or hashlib.sha256(np.ravel(array).view(np.uint8).data).hexdigest()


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
        self.release: Callable[[], None] = relative.release if relative else lambda: None
        """Gives up the pages of a mapped model file that making an array may have read."""

    def share(self, array: Array, place: Hashable, make: Callable[[Array], _Form]) -> _Form:
        """`make(array)`, or what an equal array was already made into for `place`.

        `place` tells apart the forms of one array, such as its copies on two devices.
        """
        key = place, array.dtype, array.shape, digest_of(array)
        copy = self._known.get(key)
        if copy is None:
            copy = self._known[key] = _Copy(make(array), array.nbytes)
        self._held.add(copy)
        if array.nbytes >= _LARGE:
            self.release()
        value: _Form = copy.value
        return value


def bytes_held(holders: Iterable[Weights]) -> int:
    """The size of all that these hold, with each shared copy counted once."""
    return sum(copy.size for copy in {copy for holder in holders for copy in holder._held})
