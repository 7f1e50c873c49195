"""Tensors of one type in one buffer, so that a single copy appends to all of a model's caches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from twinfer.backends.base import Backend
from twinfer.graph.types import Array, Shape, TensorType
from twinfer.tensors.handles import SubTensorHandle, TensorHandle
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import BufferSlice, MemorySource

_BANK_BYTES = 128 * 2**20
"""Every OpenCL device of the full profile can allocate this much at once."""


class Bank:
    """A tensor on `backend` whose first axis counts `size` members."""

    def __init__(self, backend: Backend, member: TensorType, size: int) -> None:
        self.backend, self.member, self.size = backend, member, size
        self._bytes = backend.create_buffer(size * member.nbytes)
        info = TensorInfo((size, *member.shape), member.dtype)
        self._handle = backend.tensor_handle_factory.create_tensor_handle(info, False)
        self._handle.import_memory(self._bytes, MemorySource.DEVICE)

    def memory_of(self, member: int) -> BufferSlice:
        return self._bytes.slice(member * self.member.nbytes, self.member.nbytes)

    def window(self, members: range, shape: Shape, origin: Shape = ()) -> TensorHandle:
        """A sub-tensor on the same part of several members: by default, their first corner."""
        origin = origin or (0,) * len(shape)
        return SubTensorHandle(self._handle, (len(members), *shape), (members.start, *origin))


class Resident(NamedTuple):
    """A tensor of this live `shape`, in the first corner of a member of a bank."""

    bank: Bank
    member: int
    shape: Shape

    def window(self) -> TensorHandle:
        return self.bank.window(range(self.member, self.member + 1), self.shape)

    def at_capacity(self) -> Self:
        return self._replace(shape=self.bank.member.shape)

    def read(self) -> Array:
        with self.window().mapped() as elements:
            return np.array(elements[0])

    def write(self, values: Array) -> None:
        with self.window().mapped() as elements:
            elements[0] = values


def in_banks(names: Sequence[str], member: TensorType) -> Iterator[tuple[str, ...]]:
    """The names, in runs of as many as one bank takes."""
    size = max(_BANK_BYTES // max(member.nbytes, 1), 1)
    return (tuple(names[first : first + size]) for first in range(0, len(names), size))
