"""Workloads: a fused group, made ready to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.errors import BindingError
from twinfer.graph.types import Array
from twinfer.tensors.factory import TensorHandleFactory
from twinfer.tensors.handles import TensorHandle

if TYPE_CHECKING:
    from twinfer.backends.base import Backend


@dataclass
class WorkingMemDescriptor:
    """The handles of one layer. A workload reads these lists each time that it runs."""

    inputs: list[TensorHandle] = field(default_factory=list)
    outputs: list[TensorHandle] = field(default_factory=list)
    workspace: list[TensorHandle] = field(default_factory=list)
    """One handle of bytes, if the workload asked for a workspace."""


class Replay(ABC):
    """A run that a stream has recorded."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """Upload, launch, download and finish, with the same result as the separate calls.

        If a tensor has been mapped or has moved since, do nothing and return False.
        """


class Stream:
    """An in-order queue of work. Each working-memory handle has its own.

    These defaults suit a backend whose work is done when the call returns.
    """

    def upload(self, handle: TensorHandle, array: Array) -> None:
        """Copy `array` in. It must not change until `finish`."""
        with handle.mapped() as elements:
            np.copyto(elements, array)

    def download(self, handle: TensorHandle, array: Array) -> None:
        """Copy out to `array`, which is complete after `finish`."""
        with handle.mapped() as elements:
            np.copyto(array, elements)

    def copy(self, source: TensorHandle, target: TensorHandle) -> None:
        """Copy between two tensors or windows of one shape and type, in different roots."""
        with source.mapped() as values, target.mapped() as elements:
            np.copyto(elements, values)

    def finish(self) -> None:
        """Wait for all queued work."""

    def record(
        self,
        launches: Sequence[Callable[[], None]],
        inputs: Sequence[TensorHandle],
        outputs: Sequence[TensorHandle],
    ) -> Replay | None:
        """A quicker way to repeat the run that has just finished, if there is one.

        The runtime uses it only while every descriptor holds the handles that it holds now.
        """
        return None


class Workload(ABC):
    """Made once for each step at load, and shared by all working-memory handles."""

    workspace_bytes = 0
    """Memory that a run needs beside its tensors. It holds anything when the run starts."""

    def __init__(self, group: KernelComponentGroup, inputs: Sequence[int]) -> None:
        self.group = group
        self.inputs = tuple(inputs)
        """The tensors read through handles: the group's inputs, less any constants packed."""
        self.outputs = group.outputs

    @abstractmethod
    def bind(self, descriptor: WorkingMemDescriptor, stream: Stream) -> Callable[[], None]:
        """A function that queues one run over the handles that `descriptor` then holds."""

    def require_layouts(self, descriptor: WorkingMemDescriptor) -> None:
        """Raise unless the handles are laid out as the tensors that this workload was made for."""
        for tensors, handles in (
            (self.inputs, descriptor.inputs),
            (self.outputs, descriptor.outputs),
        ):
            if len(tensors) != len(handles):
                raise BindingError(f"the workload takes {len(tensors)} handles, not {len(handles)}")
            for tensor, handle in zip(tensors, handles):
                info = self.group.context.infos[tensor]
                found = (handle.get_shape(), handle.get_data_type(), handle.get_strides())
                if found != (info.shape, info.data_type, info.strides):
                    raise BindingError(f"{handle} is not laid out as {info}")


class WorkloadFactory(TensorHandleFactory):
    backend: "Backend"

    def create_workloads(self, groups: Sequence[KernelComponentGroup]) -> list[Workload]:
        """A workload for each group. Asking for many at once lets a backend compile together."""
        return self.backend.create_workloads(groups)
