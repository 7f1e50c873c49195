"""The OpenCL backend.

The compiler is imported when it is first asked for, since a model from the cache needs none of it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from twinfer.backends.base import Backend
from twinfer.backends.fusion.context import MemoryDescriptor
from twinfer.backends.fusion.graph import KernelComponentGraph
from twinfer.backends.fusion.policy import FusionPolicy
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Lifetime, PlannedTensor, Step
from twinfer.backends.workload import Stream, Workload
from twinfer.graph.network import Network, Node
from twinfer.graph.types import Array
from twinfer.tensors.storage import DeviceBuffer, Storage
from twinfer_accel.devices.device import open_device
from twinfer_accel.devices.targets import device_class
from twinfer_accel.execution.cpu import stored
from twinfer_accel.execution.staging import create_stream
from twinfer_accel.kernels.cpu import arm, x86
from twinfer_accel.kernels.program import distinct, program_source
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.emulated import create_buffer
from twinfer_accel.memory.storage import OpenCLStorage
from twinfer_accel.planning.lifetimes import lifetimes
from twinfer_accel.planning.order import lowest_peak_order


class OpenCLBackend(Backend):
    """`device` is `gpu`, `cpu`, `emulated`, `oclgrind`, an index or part of a name."""

    name = "opencl"
    runs_loops = True

    def __init__(self, device: str | int | None = None) -> None:
        super().__init__()
        self.device = open_device(device)
        target = self.device.target
        self.has_workspaces = not target.is_cpu
        self.sums_in_integers = x86.is_available(target) or arm.has_dot_products(target)

    @property
    def device_name(self) -> str:
        return f"{self.device.entry.name} ({self.device.entry.driver})"

    @property
    def device_class(self) -> str:
        return device_class(self.device.entry, self.device.target)

    def create_buffer(self, size: int) -> DeviceBuffer:
        return create_buffer(self.device, size)

    def owns(self, buffer: DeviceBuffer) -> bool:
        return isinstance(buffer, Buffer) and buffer.device is self.device

    def create_storage(self) -> Storage:
        return OpenCLStorage(self.device)

    def create_stream(self) -> Stream:
        return create_stream(self.device, self.threads)

    def refusal(self, node: Node, network: Network) -> str | None:
        from twinfer_accel.kernels.generate import refusal

        tensors = (*node.inputs, *node.outputs)
        return refusal([network.types[name] for name in tensors], self.device.target)

    def lay_out(self, network: Network) -> Network:
        from twinfer_accel.planning.layout import channels_last
        from twinfer_accel.planning.scalings import with_scalings

        return channels_last(with_scalings(network))

    def fusion_policy(
        self, graph: KernelComponentGraph, mem_map: Mapping[int, MemoryDescriptor]
    ) -> FusionPolicy:
        from twinfer_accel.planning.masked_attention import MaskedAttentionFusion
        from twinfer_accel.planning.siblings import SiblingFusion

        target = self.device.target
        policy = MaskedAttentionFusion if target.is_cpu else SiblingFusion
        return policy(graph, mem_map, target)

    def order(self, steps: Sequence[Step], tensors: Mapping[str, PlannedTensor]) -> list[Step]:
        return lowest_peak_order(steps, tensors)

    def lifetimes(
        self, steps: Sequence[Step], tensors: Mapping[str, PlannedTensor], in_place: bool
    ) -> list[Lifetime]:
        own = {name: tensor for name, tensor in tensors.items() if tensor.backend is self}
        return lifetimes(steps, own, in_place)

    def write_code(self, group: KernelComponentGroup) -> str:
        from twinfer_accel.kernels.generate import generate

        kernels = [kernel for kernel, _ in generate(group, self.device.target)]
        return program_source(distinct(kernels), self.device.target)

    def create_workloads(self, groups: Sequence[KernelComponentGroup]) -> list[Workload]:
        from twinfer_accel.execution.building import build_workloads

        return list(build_workloads(self.device, groups, self.device.target))

    def cache_identity(self) -> str | None:
        """Only a CPU's models are cached, and none of a subclass, which may compile otherwise."""
        is_cached = self.device.target.is_cpu and type(self) is OpenCLBackend
        return stored.identity(self.device) if is_cached else None

    def describe_workload(self, workload: Workload) -> list[tuple[Any, Array]]:
        return stored.describe(workload)

    def restore_workloads(
        self, described: Sequence[tuple[KernelComponentGroup, Sequence[tuple[Any, Array]]]]
    ) -> list[Workload]:
        return stored.restore(self.device, described)
