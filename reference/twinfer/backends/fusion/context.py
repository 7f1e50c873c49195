"""The tensors that components read and write."""

import copy
import enum
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from twinfer.backends.registry import default_backend
from twinfer.backends.weights import Weights
from twinfer.graph.network import Derivation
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

    def __init__(self, backend: "Backend | None" = None, weights: Weights | None = None) -> None:
        self.backend = backend or default_backend()
        self.weights = weights or Weights()
        """Where a backend keeps what it packs, so that the model has one copy."""
        self.names: list[str] = []
        self.derivations: Mapping[str, Derivation] = {}
        """Which of the model's tensors each one that a rewrite introduced stands for."""
        self.ids: dict[str, int] = {}
        self.types: list[TensorType] = []
        self.infos: list[TensorInfo] = []
        """How each tensor is stored. A plan may add padding or strides, or store floats as half."""
        self.mem_map: dict[int, MemoryDescriptor] = {}
        self.constants: dict[int, Array] = {}
        self.allows_winograd = True
        self.precision = "float32"
        self.halves: Collection[str] = ()
        """The float32 tensors that will be stored in 16 bits, if they are stored."""

    def create_tensor(
        self, info: TensorInfo, memory_type: MemoryType = MemoryType.VIRTUAL, name: str = ""
    ) -> int:
        tensor = self.ids[name] = len(self.infos)
        self.names.append(name)
        self.types.append(info.tensor_type)
        self.infos.append(info)
        size = 0 if memory_type is MemoryType.VIRTUAL else info.total_size
        self.mem_map[tensor] = MemoryDescriptor(memory_type, size)
        return tensor

    def create_constant(self, value: Array, name: str = "") -> int:
        """A tensor known at load, which a backend may pack into its workloads."""
        tensor = self.create_tensor(TensorInfo(value.shape, value.dtype), MemoryType.USER, name)
        self.constants[tensor] = value
        return tensor

    def names_of(self, tensors: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.names[tensor] for tensor in tensors)

    def model_name(self, tensor: int) -> str:
        """What the model calls a tensor."""
        name = self.names[tensor]
        return self.derivations.get(name, Derivation(name)).source

    def stored_as(self, infos: Mapping[str, TensorInfo]) -> Self:
        """A copy in which the named tensors have these infos."""
        context = copy.copy(self)
        context.infos = [infos.get(name, info) for name, info in zip(self.names, self.infos)]
        return context
