"""The part of a backend that tensors need."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from twinfer.tensors.log import Call
from twinfer.tensors.storage import DeviceBuffer, MemorySource, Storage


class StorageBackend(ABC):
    default: ClassVar[Callable[[], "StorageBackend"]]
    """Gives the backend of a tensor that was given none. The registry of backends sets it."""

    name: str
    import_flags = MemorySource.MALLOC | MemorySource.DEVICE
    supports_sub_tensors = True
    log: list[Call] | None = None
    """Set this to a list to record every handle call."""
    uses_shifting = False
    """Whether any tensor ever needed shifting. Until then the runtime does not look."""

    @abstractmethod
    def create_buffer(self, size: int) -> DeviceBuffer: ...

    @abstractmethod
    def owns(self, buffer: DeviceBuffer) -> bool:
        """Whether this backend's kernels can reach `buffer`."""

    @abstractmethod
    def create_storage(self) -> Storage: ...
