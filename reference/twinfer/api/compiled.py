"""A thin convenience over the runtime: arrays in and out by name."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from twinfer.api.arrays import as_input, require_input_names
from twinfer.api.resident import ResidentRun
from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.compiler.options import Options, options_for
from twinfer.compiler.pipeline import optimize
from twinfer.errors import BindingError, DeviceError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.placement.blocks import MemoryStrategy
from twinfer.runtime.execution import Observer
from twinfer.runtime.runtime import Runtime
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import MemorySource


def out_of_memory(doing: str, error: MemoryError) -> DeviceError:
    return DeviceError(f"the host ran out of memory while {doing}: {error}".removesuffix(": "))


class CompiledModel:
    """A network of fixed shapes that is ready to run, from any number of threads.

    If `network` is a function that reads one, its weights need not stay in memory.
    """

    def __init__(
        self,
        network: Network | Callable[[], Network],
        backends: Sequence[Backend],
        options: Options | None = None,
        strategy: MemoryStrategy | None = None,
    ) -> None:
        self._imported = network
        network = network if isinstance(network, Network) else network()
        self.optimized = optimize(network, backends, options=options or options_for(backends))
        self.inputs = {name: TensorInfo.of(network.types[name]) for name in network.inputs}
        self.outputs = {
            name: TensorInfo.of(network.types[tensor]) for name, tensor in network.outputs.items()
        }
        self._sources = {name: network.types[name] for name in network.inputs}
        self._results = {name: network.types[tensor] for name, tensor in network.outputs.items()}
        del network
        self._strategy = strategy
        self._runtime: Runtime = backends[0].create_runtime()
        self._id = self._runtime.load_network(self.optimized, strategy=strategy)
        self._idle = [self.create_working_mem_handle()]

    @cached_property
    def network(self) -> Network:
        """The model as imported."""
        return self._imported if isinstance(self._imported, Network) else self._imported()

    @property
    def plan(self) -> Plan:
        return self._runtime.get_plan(self._id)

    def create_working_mem_handle(self) -> WorkingMemHandle:
        return self._runtime.create_working_mem_handle(self._id)

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        """Whether each input has an array of its shape."""
        if type(inputs) is not dict:
            return False
        for name, source in self._sources.items():
            if getattr(inputs.get(name), "shape", None) != source.shape:
                return False
        return True

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as new arrays."""
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self.create_working_mem_handle()
        try:
            results = self.run_in(memory, inputs)
        except BindingError:
            self._idle.append(memory)
            raise
        except MemoryError as error:
            raise out_of_memory("running the model", error) from None
        # After any other error or an interrupt, the memory may be in any state and is dropped.
        self._idle.append(memory)
        return results

    def run_in(
        self, memory: WorkingMemHandle, inputs: Mapping[str, Any], observer: Observer | None = None
    ) -> dict[str, Array]:
        """`run`, in a working memory of the caller's choice."""
        if type(inputs) is not dict or inputs.keys() != self._sources.keys():
            require_input_names(inputs, list(self._sources))
        arrays: dict[int, Array] = {}
        for name, source in self._sources.items():
            arrays[len(arrays)] = as_input(name, inputs[name], source)
        results: dict[str, Array] = {}
        targets: dict[int, Array] = {}
        for name, result in self._results.items():
            results[name] = targets[len(targets)] = np.empty(result.shape, result.dtype)
        self._runtime.execute(memory, arrays, targets, observer=observer)
        return results

    def on_device(self, inputs: Mapping[str, TensorHandle] | None = None) -> ResidentRun:
        """A run whose inputs and outputs stay on the device, with a working memory of its own.

        `inputs` may supply handles, such as another run's outputs. The rest are allocated.
        """
        return ResidentRun(self._runtime, self._resident_id, self.optimized, inputs or {})

    @cached_property
    def _resident_id(self) -> int:
        """Caller memory changes the plan, so the network is loaded a second time."""
        device = MemorySource.DEVICE
        return self._runtime.load_network(self.optimized, device, device, self._strategy)
