"""The tensors that components read and write."""

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

from twinfer.backends.registry import default_backend
from twinfer.graph.types import Array, TensorType
from twinfer.placement.blocks import ALIGNMENT
from twinfer.tensors.info import TensorInfo

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


class MemoryType(enum.Enum):
    USER = enum.auto()
    """The caller's."""
    AUXILIARY = enum.auto()
    """Scratch between kernels."""
    VIRTUAL = enum.auto()
    """No storage: a value inside one kernel."""


@dataclass(frozen=True)
class MemoryDescriptor:
    memory_type: MemoryType
    size: int = 0
    alignment: int = ALIGNMENT


class WorkloadContext:
    """Issues tensor ids for `backend`, by default the reference, and owns their memory map."""

    def __init__(self, backend: "Backend | None" = None) -> None:
        self.backend = backend or default_backend()
        self.types: list[TensorType] = []
        self.infos: list[TensorInfo] = []
        """How each tensor is stored. A plan may add padding or strides, or store floats as half."""
        self.mem_map: dict[int, MemoryDescriptor] = {}
        self.constants: dict[int, Array] = {}
        self.allows_winograd = True

    def create_tensor(self, info: TensorInfo, memory_type: MemoryType = MemoryType.VIRTUAL) -> int:
        tensor = len(self.infos)
        self.types.append(info.tensor_type)
        self.infos.append(info)
        size = 0 if memory_type is MemoryType.VIRTUAL else info.total_size
        self.mem_map[tensor] = MemoryDescriptor(memory_type, size)
        return tensor

    def create_constant(self, value: Array) -> int:
        """A tensor known at load, which a backend may pack into its workloads."""
        tensor = self.create_tensor(TensorInfo(value.shape, value.dtype), MemoryType.USER)
        self.constants[tensor] = value
        return tensor
