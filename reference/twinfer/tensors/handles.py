"""Handles: what workloads, output handlers and working memory hold."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from twinfer.graph.types import Array, DType, Shape
from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.info import Region, TensorInfo, whole_numbers
from twinfer.tensors.storage import MemorySource, State
from twinfer.tensors.tensor import SubTensor, Tensor
from twinfer.uncopyable import Uncopyable

if TYPE_CHECKING:
    from twinfer.tensors.groups import MemoryGroup


class TensorHandle(Uncopyable):
    """A handle on a new tensor of `backend`. An illegal call raises `StateError`."""

    _group: "MemoryGroup | None" = None

    def __init__(self, info: TensorInfo, backend: StorageBackend | None = None) -> None:
        self._tensor = Tensor(backend)
        self._tensor.allocator().init(info)

    @property
    def state(self) -> State:
        return self._tensor.state

    def set_memory_group(self, group: "MemoryGroup") -> None:
        self._group = group

    def manage(self) -> None:
        """Open a lifetime in the memory group. `allocate` closes it."""
        self._tensor.allocator().manage(self._group)

    def allocate(self) -> None:
        """After `manage`, close the lifetime and reserve nothing. Else take private storage."""
        self._tensor.allocator().allocate()

    def free(self) -> None:
        self._tensor.allocator().free()

    def get_import_flags(self) -> MemorySource:
        return self._tensor.backend.import_flags

    def import_memory(self, memory: Any, source: MemorySource = MemorySource.MALLOC) -> bool:
        return self._tensor.allocator().import_memory(memory, source)

    def unimport(self) -> None:
        self._tensor.allocator().unimport()

    def map(self, blocking: bool = True) -> Array | None:
        return self._tensor.map(blocking)

    def wait(self) -> Array:
        return self._tensor.wait()

    def unmap(self) -> None:
        self._tensor.unmap()

    def mapped(self) -> AbstractContextManager[Array]:
        return self._tensor.mapped()

    def get_parent(self) -> "TensorHandle | None":
        return None

    def get_shape(self) -> Shape:
        return self._tensor.info().shape

    def get_strides(self) -> Shape:
        return self._tensor.info().strides

    def get_data_type(self) -> DType:
        return self._tensor.info().data_type

    def get_tensor(self) -> Tensor:
        return self._tensor

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._tensor.info().tensor_type} {self.state.name}>"


class SubTensorHandle(TensorHandle):
    """A window of `shape` at `coords` in `parent`, cut on any axes. Windows may nest."""

    def __init__(self, parent: TensorHandle, shape: Iterable[int], coords: Iterable[int]) -> None:
        region = Region(whole_numbers(coords, "coords"), whole_numbers(shape, "shape"))
        self._tensor = SubTensor(parent.get_tensor(), region)
        self._parent = parent

    def get_import_flags(self) -> MemorySource:
        return MemorySource.UNDEFINED

    def get_parent(self) -> TensorHandle:
        return self._parent
