"""What a backend supplies."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from twinfer.backends.fusion.context import MemoryDescriptor
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.backends.fusion.policy import FusionPolicy
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Lifetime, PlannedTensor, Step
from twinfer.backends.workload import Stream, Workload, WorkloadFactory
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.factory import TensorHandleFactory
from twinfer.tensors.groups import MemoryGroup
from twinfer.tensors.info import Padding
from twinfer.tensors.tensor import Tensor


class Backend(StorageBackend):
    """One twin on one device. A subclass takes the device's name or index, or None."""

    runtime_class: ClassVar[Callable[["Backend"], Any]]
    """The runtime lies above the backends, so it sets this itself."""

    is_exact = False
    """Whether `load` leaves out the passes that change rounding."""
    has_workspaces = False
    """Whether a workload may ask for a workspace, so that even printing a plan must build it."""
    runs_loops = False
    """Whether it is offered `Recur`. Otherwise, or if it refuses one, it gets each trip's nodes."""
    sums_in_integers = False
    """Whether it gets integer sums for dequantised operands. It must fuse their scaling."""
    threads: int | None = None
    """The most CPU threads for one run. None leaves it to the backend."""

    def __init__(self) -> None:
        self.memory_group = MemoryGroup()
        """The group of the handles that the factories make as managed."""
        self.tensor_handle_factory = TensorHandleFactory(self, self.memory_group)
        self.workload_factory = WorkloadFactory(self, self.memory_group)

    def create_tensor(self) -> Tensor:
        return Tensor(self)

    def create_runtime(self) -> Any:
        """A `Runtime` for this backend."""
        return Backend.runtime_class(self)

    @property
    @abstractmethod
    def device_name(self) -> str: ...

    @property
    def device_class(self) -> str:
        """What a baseline files this device under. Devices of one class plan and round alike."""
        return self.device_name

    def __str__(self) -> str:
        return f"{self.name} on {self.device_name}"

    def create_stream(self) -> Stream:
        return Stream()

    def refusal(self, node: Node, network: Network) -> str | None:
        """Why this backend cannot run `node`, or None if it can."""
        return None

    def lay_out(self, network: Network) -> Network:
        """The network rewritten into the physical shapes that this backend prefers."""
        return network

    def fusion_policy(
        self, graph: KernelComponentGraph, mem_map: Mapping[int, MemoryDescriptor]
    ) -> FusionPolicy:
        return FusionPolicy(graph, mem_map)

    def padding(self, group: KernelComponentGroup) -> Mapping[int, Padding]:
        """The padding that a group's kernel wants around its stored tensors.

        Caller memory is never padded, so the kernel must follow the infos that it is given.
        """
        return {}

    def order(self, steps: Sequence[Step], tensors: Mapping[str, PlannedTensor]) -> list[Step]:
        """A topological order for the steps between the inputs and the outputs.

        By default that is by longest distance from a source, ties by insertion.
        """
        made_at: dict[str, int] = {}
        depths = {}
        for step in steps:
            depths[step.guid] = 1 + max((made_at.get(name, 0) for name in step.inputs), default=0)
            made_at.update(dict.fromkeys(step.outputs, depths[step.guid]))
        return sorted(steps, key=lambda step: (depths[step.guid], step.guid))

    @abstractmethod
    def lifetimes(
        self, steps: Sequence[Step], tensors: Mapping[str, PlannedTensor], in_place: bool
    ) -> list[Lifetime]:
        """When each planned root of this backend is live. `in_place` lets two share a block."""

    @abstractmethod
    def write_code(self, group: KernelComponentGroup) -> str:
        """The source of a group's kernel."""

    @abstractmethod
    def create_workloads(self, groups: Sequence[KernelComponentGroup]) -> list[Workload]: ...

    def cache_identity(self) -> str | None:
        """All that decides what this backend makes of a network, if that may be cached.

        A backend that has one also defines the next two methods.
        """
        return None

    def describe_workload(self, workload: Workload) -> list[tuple[Any, Array]]:
        """Each of its kernels as a plain value, with the bytes of its constants."""
        raise NotImplementedError

    def restore_workloads(
        self, described: Sequence[tuple[KernelComponentGroup, Sequence[tuple[Any, Array]]]]
    ) -> list[Workload]:
        """The inverse. These groups have no components, only their stored tensors."""
        raise NotImplementedError
