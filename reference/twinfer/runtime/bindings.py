"""The caller's arrays, and the handles made from them ahead of a run."""

import itertools
import operator
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from twinfer.errors import BindingError, MemoryImportError, StateError
from twinfer.graph.types import TensorType
from twinfer.runtime.loaded import LoadedNetwork
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import MemorySource

Bindings: TypeAlias = Mapping[int, Any] | Iterable[tuple[int, Any]]
"""Binding ids, each with an array, or with a buffer slice if the source is DEVICE."""


def as_pairs(bindings: Bindings) -> list[tuple[int, Any]]:
    given = bindings.items() if isinstance(bindings, Mapping) else bindings
    try:
        return [(operator.index(binding_id), data) for binding_id, data in given]
    except (TypeError, ValueError):
        raise BindingError(
            "bindings are a mapping or a list of (binding id, array) pairs, where a binding id "
            "is a position among the network's inputs or outputs"
        ) from None


def require_array(array: Any, expected: TensorType, what: str) -> None:
    if not isinstance(array, np.ndarray):
        raise BindingError(f"{what} must be a NumPy array, not {type(array).__name__}")
    if array.shape != expected.shape or array.dtype != expected.dtype:
        given = f"{array.dtype}{list(array.shape)}"
        raise BindingError(f"{what} must be {expected}, but it is {given}")


class Imported(NamedTuple):
    binding_id: int
    memory: Any
    handle: TensorHandle


class PreImported:
    """The pre-imported handles of one side, inputs or outputs, of one network."""

    def __init__(self, loaded: LoadedNetwork, side: str) -> None:
        self._loaded, self._side = loaded, side
        is_input = side == "input"
        self._source = loaded.input_source if is_input else loaded.output_source
        self._tensors = loaded.input_tensors if is_input else loaded.output_tensors
        self._ids = itertools.count()
        self._entries: dict[int, Imported] = {}
        self._held: dict[object, Sequence[int]] = {}
        self._lock = threading.RLock()
        """Re-entrant, since a collection may clear ids at any time."""

    def add(self, bindings: Bindings) -> list[int]:
        if not self._source:
            raise MemoryImportError(f"the network was loaded without an {self._side} source")
        made = [Imported(*pair, self.adopt(*pair)) for pair in as_pairs(bindings)]
        with self._lock:
            entries = {next(self._ids): entry for entry in made}
            self._entries.update(entries)
        return list(entries)

    def clear(self, ids: Iterable[int]) -> None:
        ids = list(ids)
        with self._lock:
            entries = self._find(ids)
            if len(set(ids)) < len(ids):
                raise BindingError(f"ids {ids} repeat")
            if any(imported in held for held in self._held.values() for imported in ids):
                raise StateError(f"cannot clear an imported {self._side} while a run uses it")
            for entry in entries:
                entry.handle.get_tensor().storage.require("unimport")
            for imported, entry in zip(ids, entries):
                entry.handle.unimport()
                del self._entries[imported]

    def hold(self, ids: Sequence[int], holder: object) -> list[Imported]:
        """The entry behind each id, which cannot be cleared until `release(holder)`."""
        with self._lock:
            self._held[holder] = ids
            return self._find(ids)

    def release(self, holder: object) -> None:
        with self._lock:
            self._held.pop(holder, None)

    def _find(self, ids: Sequence[int]) -> list[Imported]:
        for imported in ids:
            if imported not in self._entries:
                raise BindingError(f"imported {self._side} {imported!r} is unknown or cleared")
        return [self._entries[imported] for imported in ids]

    def adopt(self, binding_id: int, memory: Any) -> TensorHandle:
        """A new handle on `memory`."""
        if binding_id not in range(len(self._tensors)):
            raise BindingError(f"there is no {self._side} with binding id {binding_id!r}")
        name = self._tensors[binding_id]
        declared = self._loaded.network.types[name]
        if self._source == MemorySource.MALLOC:
            require_array(memory, declared, f"{self._side} {name!r}")
        factory = self._loaded.optimized.owner(name).tensor_handle_factory
        handle = factory.create_tensor_handle(TensorInfo.of(declared), is_memory_managed=False)
        handle.get_tensor().label = name
        handle.import_memory(memory, self._source)
        return handle
