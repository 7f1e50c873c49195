"""Checks on memory that a caller offers to a tensor."""

from typing import Any

import numpy as np

from twinfer.errors import MemoryImportError
from twinfer.graph.types import Array
from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import BufferSlice, DeviceBuffer, MemorySource


def as_source(spelling: MemorySource | int | str | None) -> MemorySource:
    """One memory source, or UNDEFINED, from a member, its value or its name."""
    for name, source in MemorySource.__members__.items():
        if spelling in (source, name, name.lower()):
            return source
    if spelling is not None:
        raise MemoryImportError(f"{spelling!r} is not one memory source")
    return MemorySource.UNDEFINED


def share_bytes(a: object, b: object) -> bool:
    """Whether two host arrays, or two buffers or slices of buffers, may overlap."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    a, b = _sliced(a), _sliced(b)
    if not (isinstance(a, BufferSlice) and isinstance(b, BufferSlice) and a.buffer is b.buffer):
        return False
    return max(a.offset, b.offset) < min(a.offset + a.size, b.offset + b.size)


def _sliced(memory: object) -> object:
    return memory.slice(0, memory.size) if isinstance(memory, DeviceBuffer) else memory


def adoptable(
    memory: Any, source: MemorySource, info: TensorInfo, backend: StorageBackend
) -> Array | BufferSlice:
    """The leading bytes of `memory` that the tensor will occupy. Never a copy."""
    source = as_source(source)
    if not source & backend.import_flags:
        raise MemoryImportError(f"backend {backend.name!r} cannot import from {source!r}")
    if source == MemorySource.MALLOC:
        data = _host_bytes(memory)
        _require_fit(data.size, data.ctypes.data, info)
        return data[: info.total_size]
    memory = _sliced(memory)
    if not isinstance(memory, BufferSlice) or not backend.owns(memory.buffer):
        raise MemoryImportError(f"DEVICE memory must be a buffer of {backend}, or a slice of one")
    _require_fit(memory.size, memory.offset, info)
    return memory.buffer.slice(memory.offset, info.total_size)


def _host_bytes(memory: Any) -> Array:
    try:
        array = memory if isinstance(memory, np.ndarray) else np.asarray(memoryview(memory))
    except TypeError:
        raise MemoryImportError(f"MALLOC memory is an array, not {type(memory).__name__}") from None
    if array.dtype.hasobject:
        raise MemoryImportError("cannot import an array of Python objects")
    if not array.flags.c_contiguous:
        raise MemoryImportError("cannot import an array that is not C-contiguous")
    if not array.flags.writeable:
        raise MemoryImportError("cannot import a read-only array")
    return np.asarray(array).reshape(-1).view(np.uint8)


def _require_fit(size: int, address: int, info: TensorInfo) -> None:
    if size < info.total_size:
        raise MemoryImportError(f"{info} needs {info.total_size} bytes, but got {size}")
    if address % info.data_type.itemsize:
        raise MemoryImportError(f"the memory is not aligned for {info.data_type} elements")
