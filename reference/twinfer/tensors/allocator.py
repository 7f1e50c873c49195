"""How a root tensor gets and loses its storage."""

from typing import TYPE_CHECKING, Any

from twinfer.errors import MemoryImportError, StateError
from twinfer.tensors.importing import adoptable
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import MemorySource, State

if TYPE_CHECKING:
    from twinfer.tensors.groups import MemoryGroup
    from twinfer.tensors.tensor import Tensor


class TensorAllocator:
    """The storage calls of a `Tensor`. Each follows the state table."""

    def __init__(self, tensor: "Tensor") -> None:
        self._tensor = tensor
        self._storage = tensor.storage

    def init(self, info: TensorInfo) -> None:
        """Give the tensor's live info the values of `info`."""
        self._tensor.info().assign(info)

    def manage(self, group: "MemoryGroup | None") -> None:
        """Open a lifetime in `group`."""
        self._join(group, shares=True)

    def _join(self, group: "MemoryGroup | None", shares: bool) -> None:
        tensor = self._tensor
        with tensor._logged("manage"):
            self._storage.require("manage")
            if group is None:
                raise StateError("manage() needs a memory group: call set_memory_group() first")
            if tensor._group not in (None, group):
                raise StateError("the tensor is associated with another memory group")
            group._open_lifetime(tensor, shares)
            self._storage.manage()
            tensor._host_group = group

    def allocate(self) -> None:
        """Close the open lifetime, or draw on the associated group, or take private storage."""
        tensor = self._tensor
        if tensor._group and tensor.state in (State.CREATED, State.FREED):
            self._join(tensor._group, shares=False)
        with tensor._logged("allocate"):
            self._storage.allocate(tensor.info().total_size)
            if tensor._host_group:
                tensor._host_group._close_lifetime(tensor)
            tensor.info()._locked = True

    def free(self) -> None:
        """Give up the storage. Imported memory is left as it is."""
        tensor = self._tensor
        with tensor._logged("free"):
            self._storage.free()
            if tensor._host_group:
                tensor._host_group._forget(tensor)
            tensor._host_group = None
            tensor.info()._locked = False

    def import_memory(self, memory: Any, source: MemorySource = MemorySource.MALLOC) -> bool:
        """Adopt the caller's memory, which is never freed here."""
        tensor = self._tensor
        with tensor._logged("import_memory"):
            self._storage.require("import_memory")
            self._storage.import_memory(adoptable(memory, source, tensor.info(), tensor.backend))
            tensor.info()._locked = True
        return True

    def unimport(self) -> None:
        with self._tensor._logged("unimport"):
            self._storage.unimport()
            self._tensor.info()._locked = False


class WindowAllocator(TensorAllocator):
    """A sub-tensor's storage is its root's business."""

    def manage(self, group: "MemoryGroup | None") -> None:
        pass

    def allocate(self) -> None:
        pass

    def free(self) -> None:
        raise StateError("cannot free a sub-tensor: free its root")

    def import_memory(self, memory: Any, source: MemorySource = MemorySource.MALLOC) -> bool:
        raise MemoryImportError("a sub-tensor cannot import memory: import into its root")

    def unimport(self) -> None:
        raise StateError("cannot unimport a sub-tensor: unimport its root")
