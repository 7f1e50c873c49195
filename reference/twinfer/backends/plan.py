"""What a loaded network declares: steps, tensors, views, lifetimes and offsets."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.workload import Workload
from twinfer.graph.network import Node
from twinfer.graph.types import Shape
from twinfer.placement.blocks import MemBin, MemBlock, align, min_possible_memory
from twinfer.tensors.info import TensorInfo

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


class StepKind(enum.Enum):
    INPUT = "input"
    KERNEL = "kernel"
    VIEW = "view"
    """A concat or split whose parts are windows, so that nothing runs."""
    TRANSFER = "transfer"
    OUTPUT = "output"


@dataclass(frozen=True)
class Step:
    """One layer or fused group."""

    guid: int
    kind: StepKind
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...] = ()
    group: KernelComponentGroup | None = field(default=None, compare=False, repr=False)
    workload: Workload | None = field(default=None, compare=False, repr=False)
    workspace: tuple[str, ...] = ()
    """The tensor of bytes that the workload needs during this step alone, if there is one."""

    @property
    def origin(self) -> tuple[str, ...]:
        """The model's nodes that this step covers."""
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.origin))

    @property
    def label(self) -> str:
        return "+".join(node.op.label for node in self.nodes) or self.kind.value.title()


class Home(enum.Enum):
    """Where a root tensor's bytes come from."""

    ARENA = "arena"
    CALLER = "caller"
    """Imported for each run."""
    SHARED = "shared"
    """Host memory that two backends import."""
    OWN = "own"
    """A buffer of its own in the working memory, which keeps its contents between runs."""


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor with storage: a root, or the window at `origin` in `parent`."""

    info: TensorInfo
    backend: "Backend"
    home: Home
    root: str
    parent: str | None = None
    origin: Shape = ()


@dataclass(frozen=True)
class Lifetime:
    """Positions in the list of steps, both inclusive.

    Several roots make an in-place chain: each is overwritten by the step that makes the next.
    """

    roots: tuple[str, ...]
    first: int
    last: int


@dataclass(frozen=True)
class Placement:
    bin: int
    offset: int


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    """In execution order: an INPUT step for each input first, an OUTPUT step for each last."""
    tensors: Mapping[str, PlannedTensor]
    """Parents come before their windows."""
    lifetimes: tuple[Lifetime, ...] = ()
    bins: tuple[MemBin, ...] = ()
    """Each block's `index` is a position in `lifetimes`."""

    def create_memory_profile(self) -> list[MemBlock]:
        return [
            MemBlock(life.first, life.last, self._size(life), 0, index)
            for index, life in enumerate(self.lifetimes)
        ]

    def _size(self, life: Lifetime) -> int:
        return align(max(self.tensors[root].info.total_size for root in life.roots))

    def backend_of(self, block: MemBlock) -> "Backend":
        return self.tensors[self.lifetimes[block.index].roots[0]].backend

    @cached_property
    def placements(self) -> Mapping[str, Placement]:
        """Where each root in the arena lies."""
        return {
            root: Placement(index, block.offset)
            for index, bin_ in enumerate(self.bins)
            for block in bin_.mem_blocks
            for root in self.lifetimes[block.index].roots
        }

    @property
    def arena_size(self) -> int:
        return sum(bin_.mem_size for bin_ in self.bins)

    @property
    def lower_bound(self) -> int:
        return min_possible_memory(self.create_memory_profile())
