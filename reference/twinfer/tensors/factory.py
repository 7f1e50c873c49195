"""Makes a backend's handles."""

from collections.abc import Iterable

from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.groups import MemoryGroup
from twinfer.tensors.handles import SubTensorHandle, TensorHandle
from twinfer.tensors.info import TensorInfo


class TensorHandleFactory:
    def __init__(self, backend: StorageBackend, memory_group: MemoryGroup) -> None:
        self.backend, self._memory_group = backend, memory_group

    def create_tensor_handle(
        self, info: TensorInfo, is_memory_managed: bool = True
    ) -> TensorHandle:
        """A CREATED handle. A managed one gets the backend's `memory_group`."""
        handle = TensorHandle(info, self.backend)
        if is_memory_managed:
            handle.set_memory_group(self._memory_group)
        return handle

    def supports_sub_tensors(self) -> bool:
        return self.backend.supports_sub_tensors

    def create_sub_tensor_handle(
        self, parent: TensorHandle, shape: Iterable[int], origin: Iterable[int]
    ) -> SubTensorHandle | None:
        """A window on `parent`, or None if this backend cannot make one there."""
        if not self.supports_sub_tensors() or parent.get_tensor().backend is not self.backend:
            return None
        return SubTensorHandle(parent, shape, origin)
