"""The caller's inputs and outputs, each between guard bytes that no run may touch."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from twinfer.backends.base import Backend
from twinfer.graph.types import Array
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import POISON, MemorySource

_GUARD = 4096
"""In bytes, on each side."""


class Guarded(ABC):
    """A tensor's elements, every `spacing`-th item of a stretch that starts `shift` items late."""

    def __init__(self, info: TensorInfo, shift: int = 0, spacing: int = 1) -> None:
        self._info, self._spacing = info, spacing
        self._start = _GUARD + shift * info.data_type.itemsize
        self._stop = self._start + info.total_size * spacing
        self._expected = np.full(self._stop + _GUARD, POISON, np.uint8)

    @abstractmethod
    def _bytes(self) -> AbstractContextManager[Array]:
        """All the bytes, guards included, as they are now."""

    def _elements(self, data: Array) -> Array:
        items = data[self._start : self._stop].view(self._info.data_type)
        return items[:: self._spacing].reshape(self._info.shape)

    def fill(self, values: Array | None) -> None:
        """Set the elements to `values`, or else to poison."""
        self._expected[:] = POISON
        if values is not None:
            self._elements(self._expected)[...] = values
        with self._bytes() as data:
            data[:] = self._expected

    def collect(self) -> Array:
        """A copy of the elements that a run has written, which may not change again."""
        with self._bytes() as data:
            values = self._elements(data).copy()
        self._elements(self._expected)[...] = values
        return values

    def damage(self) -> str | None:
        """What has changed since `fill` or `collect`, if anything."""
        with self._bytes() as data:
            changed = data != self._expected
        if not changed.any():
            return None
        if inside := np.count_nonzero(changed[self._start : self._stop]):
            return f"{inside} bytes within"
        return f"{np.count_nonzero(changed)} bytes beside"


class GuardedArray(Guarded):
    def __init__(self, info: TensorInfo, shift: int = 0, spacing: int = 1) -> None:
        super().__init__(info, shift, spacing)
        self._data = self._expected.copy()
        self.array = self._elements(self._data)

    def _bytes(self) -> AbstractContextManager[Array]:
        return nullcontext(self._data)


class GuardedHandle(Guarded):
    def __init__(self, info: TensorInfo, backend: Backend) -> None:
        super().__init__(info)
        factory, buffer = backend.tensor_handle_factory, backend.create_buffer(self._expected.size)
        self._whole = factory.create_tensor_handle(TensorInfo([buffer.size], "uint8"), False)
        self._whole.import_memory(buffer, MemorySource.DEVICE)
        self.handle = factory.create_tensor_handle(info, False)
        self.handle.import_memory(buffer.slice(self._start, info.total_size), MemorySource.DEVICE)

    def _bytes(self) -> AbstractContextManager[Array]:
        return self._whole.mapped()
