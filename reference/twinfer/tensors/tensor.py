"""A tensor: an info, a backend's storage, and host access to it."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

import numpy as np

from twinfer.errors import ArgumentError, StateError
from twinfer.graph.types import Array
from twinfer.tensors.allocator import TensorAllocator, WindowAllocator
from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.info import Region, TensorInfo, WindowInfo
from twinfer.tensors.log import Call
from twinfer.tensors.printing import IOFormatInfo, PrintRegion, format_elements
from twinfer.tensors.storage import BufferSlice, Claim, DeviceBuffer, State, Storage, serial_numbers
from twinfer.uncopyable import Uncopyable

if TYPE_CHECKING:
    from twinfer.tensors.groups import MemoryGroup


class Tensor(Uncopyable):
    """A tensor on the backend `ctx`, by default the reference. It starts without storage."""

    def __init__(self, ctx: StorageBackend | None = None) -> None:
        backend = ctx or StorageBackend.default()
        self._set_up(backend, backend.create_storage(), TensorInfo(), Claim())

    def _set_up(
        self, backend: StorageBackend, storage: Storage, info: TensorInfo, claim: Claim
    ) -> None:
        self.backend = backend
        self.storage = storage
        self.label = ""
        """What logs and errors call this tensor."""
        self._info = info
        self._claim = claim
        self._serial = self._root_serial = next(serial_numbers)
        self._group: MemoryGroup | None = None
        self._host_group: MemoryGroup | None = None
        self._is_used = True
        self._needs_shifting = False

    @property
    def state(self) -> State:
        return self.storage.state(self._claim)

    def info(self) -> TensorInfo:
        return self._info

    def allocator(self) -> TensorAllocator:
        return TensorAllocator(self)

    def associate_memory_group(self, group: "MemoryGroup") -> None:
        """Later allocation draws on `group`."""
        if (self._group or self._host_group or group) is not group:
            raise StateError("the tensor already belongs to another memory group")
        if not self._info.is_resizable:
            raise StateError("the tensor already has storage")
        self._group = group

    def map(self, blocking: bool = True) -> Array | None:
        """Wait for queued work and return the elements, or without `blocking` leave that to `wait`.

        The array is valid until `unmap`, which publishes the writes.
        """
        with self._logged("map" if blocking else "map(False)"):
            self.storage.map(self._claim, blocking)
        return self._elements() if blocking else None

    def wait(self) -> Array:
        """Complete a map and return the elements."""
        with self._logged("wait"):
            self.storage.wait(self._claim)
        return self._elements()

    def unmap(self) -> None:
        with self._logged("unmap"):
            self.storage.unmap(self._claim)

    @contextmanager
    def mapped(self) -> Iterator[Array]:
        """The elements, mapped for the length of a `with` block."""
        self.map()
        try:
            yield self._elements()
        finally:
            self.unmap()

    def kernel_access(self) -> BufferSlice:
        """The root's bytes, for a backend that is about to run a kernel over this tensor."""
        if self.backend.log is None:
            return self.storage.kernel_access(self._claim)
        with self._logged("kernel"):
            return self.storage.kernel_access(self._claim)

    def buffer(self) -> Array | None:
        """All bytes, padding included, while mapped."""
        return self.storage.mapped_bytes() if self.state is State.MAPPED else None

    def gc_buffer(self) -> DeviceBuffer:
        if self.storage.memory is None:
            raise StateError(f"the tensor has no storage: it is {self.state.name}")
        return self.storage.memory.buffer

    def clear(self) -> None:
        """Zero all bytes, padding included."""
        with self.mapped():
            self._padded_elements()[...] = 0

    def ptr_to_element(self, coords: Sequence[int]) -> Array:
        """A writable view of one element. Negative coordinates reach into the padding."""
        padded, info = self._padded_elements(), self._info
        try:
            index = [0] * (padded.ndim - len(info.shape)) + list(map(operator.index, coords))
        except TypeError:
            raise ArgumentError(f"coordinates must be integers, not {coords!r}") from None
        if len(index) == padded.ndim:
            index[-2] += info.padding.top
            index[-1] += info.padding.left
            if all(0 <= i < extent for i, extent in zip(index, padded.shape)):
                return padded[tuple(slice(i, i + 1) for i in index)].reshape(())
        raise ArgumentError(f"{list(coords)} lies outside {info}")

    def copy_from(self, src: "Tensor") -> None:
        """Copy the elements of `src` to equal coordinates, and adopt its valid region.

        A source of lower rank counts as having leading axes of extent 1.
        """
        source, target = src._elements(), self._elements()
        if src is self:
            return
        if source.dtype != target.dtype or source.ndim > target.ndim:
            raise ArgumentError(f"cannot copy {src.info()} into {self._info}")
        missing = target.ndim - source.ndim
        corner = Region((0,) * target.ndim, (1,) * missing + source.shape)
        corner.require_inside(target.shape)
        np.copyto(corner.of(target), source)
        valid = src.info().valid_region
        self._info.valid_region = Region(
            (0,) * missing + valid.origin, (1,) * missing + valid.shape
        )

    def print(self, stream: TextIO, io_fmt: IOFormatInfo | None = None) -> None:
        style = io_fmt or IOFormatInfo()
        region = style.region
        elements = self._padded_elements() if region is PrintRegion.FULL else self._elements()
        if region is PrintRegion.VALID:
            elements = self._info.valid_region.of(elements)
        stream.write(format_elements(elements, style))

    def is_used(self) -> bool:
        return self._is_used

    def mark_as_unused(self) -> None:
        self._is_used = False

    def needs_shifting(self) -> bool:
        """Whether a kernel wrote each row from the start of its left padding."""
        return self._needs_shifting

    def set_needs_shifting(self, flag: bool) -> None:
        self._needs_shifting = flag
        if flag:
            self.backend.uses_shifting = True

    def shift(self) -> None:
        """If it is needed, move each row right by the left padding and zero the gap."""
        if not self._needs_shifting:
            return
        if self.state is not State.MAPPED:
            with self.mapped():
                self.shift()
            return
        top, right, bottom, left = self._info.padding
        padded = self._padded_elements()
        rows = padded[..., top : padded.shape[-2] - bottom, : padded.shape[-1] - right]
        rows[..., left:] = rows[..., : rows.shape[-1] - left]
        rows[..., :left] = 0
        self._needs_shifting = False

    def _mapped_bytes(self) -> Array:
        data = self.buffer()
        if data is None:
            raise StateError(f"the tensor must be MAPPED, but it is {self.state.name}")
        return data

    def _elements(self) -> Array:
        return self._info.elements(self._mapped_bytes())

    def _padded_elements(self) -> Array:
        return self._mapped_bytes().view(self._info.data_type).reshape(self._info.padded_shape)

    @contextmanager
    def _logged(self, name: str) -> Iterator[None]:
        log, before, failure = self.backend.log, self.state, None
        try:
            yield
        except Exception as error:
            failure = type(error).__name__
            if self.label:
                error.add_note(f"in {name} on tensor {self.label!r}")
            raise
        finally:
            if log is not None:
                memory = self.storage.memory
                place = (memory.buffer.serial, memory.buffer.driver_maps()) if memory else (None, 0)
                who = (self._serial, self._root_serial, self._claim.region, self.label)
                log.append(Call(name, *who, before, self.state, failure, *place))


class SubTensor(Tensor):
    """A window on `region` of `parent`, sharing the root's buffer."""

    _info: WindowInfo

    def __init__(self, parent: Tensor, region: Region) -> None:
        info = WindowInfo(parent.info(), region)
        if outer := parent._claim.region:
            region = Region(tuple(map(operator.add, outer.origin, region.origin)), region.shape)
        self._set_up(parent.backend, parent.storage, info, Claim(region, info))
        self._root_serial = parent._root_serial
        self._parent = parent

    def allocator(self) -> TensorAllocator:
        return WindowAllocator(self)

    def map(self, blocking: bool = True) -> Array | None:
        self._info.require_fit()
        return super().map(blocking)

    def kernel_access(self) -> BufferSlice:
        self._info.require_fit()
        return super().kernel_access()

    def _padded_elements(self) -> Array:
        return np.atleast_2d(self._elements())
