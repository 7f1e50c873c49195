"""What each twin implements on its own: buffers, and the states of the tensors in them."""

import enum
import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass

from twinfer.errors import ArgumentError
from twinfer.graph.types import Array
from twinfer.tensors.info import Region, TensorInfo
from twinfer.uncopyable import Uncopyable

POISON = 0xFF
"""A byte that makes every float NaN and every signed integer −1."""

serial_numbers = itertools.count()


class State(enum.Enum):
    CREATED = enum.auto()
    MANAGED = enum.auto()
    ALLOCATED = enum.auto()
    IMPORTED = enum.auto()
    MAP_PENDING = enum.auto()
    MAPPED = enum.auto()
    FREED = enum.auto()


class MemorySource(enum.IntFlag):
    UNDEFINED = 0
    MALLOC = 1
    """A host array."""
    DEVICE = 2
    """A buffer of this backend, or a slice of one."""


class DeviceBuffer(Uncopyable, ABC):
    """Bytes that a backend's kernels can reach. Collection frees them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.serial = next(serial_numbers)

    def slice(self, offset: int, size: int) -> "BufferSlice":
        if min(offset, size) < 0 or offset + size > self.size:
            raise ArgumentError(f"{size} bytes at {offset} leave a buffer of {self.size}")
        return BufferSlice(self, offset, size)

    @abstractmethod
    def driver_maps(self) -> int | None:
        """How many maps of this buffer are open by the driver's own count, if it keeps one."""


@dataclass(frozen=True)
class BufferSlice:
    buffer: DeviceBuffer
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Claim:
    """Who maps or uses a storage: the root tensor, or the window on `region` of it.

    Two windows on the same region are different claims.
    """

    region: Region | None = None
    info: TensorInfo | None = None
    """A window's own, which tells where its elements lie."""


class Storage(ABC):
    """The state machine of one root tensor and its windows.

    Each method either follows the state table or raises `StateError` and changes nothing.
    `Tensor` validates the arguments and logs the calls.
    """

    memory: BufferSlice | None = None
    """Where the bytes are now, if anywhere."""

    @abstractmethod
    def state(self, claim: Claim) -> State: ...

    @abstractmethod
    def require(self, call: str) -> None:
        """Raise unless `manage`, `allocate`, `import_memory`, `unimport` or `free` is legal."""

    @abstractmethod
    def manage(self) -> None: ...

    @abstractmethod
    def allocate(self, size: int) -> None:
        """Take `size` private bytes, or when MANAGED, wait for `lend`."""

    @abstractmethod
    def lend(self, memory: BufferSlice | None) -> None:
        """A memory group gives this tensor its bytes, or takes them back."""

    @abstractmethod
    def import_memory(self, memory: Array | BufferSlice) -> None:
        """Adopt the bytes of a host array, or a slice of a buffer."""

    @abstractmethod
    def unimport(self) -> None: ...

    @abstractmethod
    def free(self) -> None: ...

    @abstractmethod
    def map(self, claim: Claim, blocking: bool) -> None: ...

    @abstractmethod
    def wait(self, claim: Claim) -> None: ...

    @abstractmethod
    def unmap(self, claim: Claim) -> None: ...

    @abstractmethod
    def mapped_bytes(self) -> Array:
        """All the root's bytes, as the host sees them while some claim is MAPPED."""

    @abstractmethod
    def is_mapped(self) -> bool:
        """Whether any claim holds a map, pending or complete."""

    @abstractmethod
    def kernel_access(self, claim: Claim) -> BufferSlice:
        """The root's bytes, for a kernel or a transfer over the claim's region."""
