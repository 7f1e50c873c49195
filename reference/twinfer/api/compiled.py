"""A thin convenience over the runtime: arrays in and out by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from twinfer.api.arrays import as_input, require_input_names
from twinfer.api.memories import SharedMemory
from twinfer.api.resident import ResidentRun
from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.options import Options, options_for
from twinfer.compiler.pipeline import optimize
from twinfer.errors import BindingError, DeviceError, ExecutionError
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


class AssumptionError(ExecutionError):
    """The network was read for inputs that gave the model another graph than these do."""

    found: Sequence[bytes] = ()
    """What the run gave for the assumed outputs, up to the first that differs."""

    @classmethod
    def of(cls, name: str, found: Sequence[bytes] = ()) -> Self:
        error = cls(f"{name!r} differs from what the network was read for; load the model itself")
        error.found = found
        return error


class CompiledModel:
    """A network of fixed shapes that is ready to run, from any number of threads.

    Models that are given the same list of `idle` memories take turns in them. One that is
    given its `plan` is restored from the cache: it has no graph, and can only `run`.
    """

    def __init__(
        self,
        network: Network | OptimizedNetwork,
        backends: Sequence[Backend] = (),
        options: Options | None = None,
        strategy: MemoryStrategy | None = None,
        idle: list[SharedMemory] | None = None,
        plan: Plan | None = None,
    ) -> None:
        if isinstance(network, Network):
            network = optimize(network, backends, options=options or options_for(backends))
        self.optimized, self._strategy = network, strategy
        self._sources, self._results = network.inputs, network.outputs
        self.inputs = {name: TensorInfo.of(kind) for name, kind in network.inputs.items()}
        self.outputs = {name: TensorInfo.of(kind) for name, kind in network.outputs.items()}
        assumptions = network.signature.assumptions
        self._assumed_inputs = {x: held for x, held in assumptions.items() if x in self._sources}
        self.assumed_outputs = {
            x: held for x, held in assumptions.items() if x not in self._sources
        }
        self.runtime: Runtime = network.backends[0].create_runtime()
        self._ids: dict[MemorySource, int] = {}
        self.is_restored = plan is not None
        if plan is not None:
            self._ids[MemorySource.UNDEFINED] = self.runtime.load_plan(network, plan)
        self._id = self.loaded_for(MemorySource.UNDEFINED)
        self._idle = [] if idle is None else idle

    def loaded_for(self, source: MemorySource) -> int:
        """The id of the network as loaded to import its inputs and outputs from `source`.

        Caller memory changes the plan, but the plans share their weights and most workloads.
        """
        if source not in self._ids:
            self._ids[source] = self.runtime.load_network(
                self.optimized, source, source, self._strategy
            )
        return self._ids[source]

    @property
    def plan(self) -> Plan:
        return self.runtime.get_plan(self._id)

    def create_working_mem_handle(self) -> WorkingMemHandle:
        return self.runtime.create_working_mem_handle(self._id)

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        """Whether each input has an array of its shape, and nothing else is given."""
        if type(inputs) is not dict or len(inputs) != len(self._sources):
            return False
        for name, source in self._sources.items():
            if getattr(inputs.get(name), "shape", None) != source.shape:
                return False
        return True

    def suits(self, inputs: Mapping[str, Array]) -> bool:
        """Whether it takes the arrays, and they hold what was assumed of them."""
        return self.takes(inputs) and not self._unlike_assumed(inputs)

    def _unlike_assumed(self, inputs: Mapping[str, Any]) -> list[str]:
        return [
            name
            for name, assumed in self._assumed_inputs.items()
            if name in inputs
            and as_input(name, inputs[name], self._sources[name]).tobytes() != assumed
        ]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as new arrays. Raises `AssumptionError` if an assumption fails."""
        if self._assumed_inputs and isinstance(inputs, Mapping):
            for name in self._unlike_assumed(self.optimized.signature.unaliased(inputs)):
                raise AssumptionError.of(name)
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = SharedMemory()
        try:
            results = self.run_in(memory.handle(self.runtime, self._id), inputs)
        except BindingError:
            self._idle.append(memory)
            raise
        except MemoryError as error:
            raise out_of_memory("running the model", error) from None
        # After any other error or an interrupt, the memory may be in any state and is dropped.
        self._idle.append(memory)
        found = []
        for name, assumed in self.assumed_outputs.items():
            found.append(results.pop(name).tobytes())
            if found[-1] != assumed:
                raise AssumptionError.of(name, found)
        return self._in_declared_types(results)

    def run_in(
        self, memory: WorkingMemHandle, inputs: Mapping[str, Any], observer: Observer | None = None
    ) -> dict[str, Array]:
        """`run`, in a working memory of the caller's choice."""
        if type(inputs) is not dict or inputs.keys() != self._sources.keys():
            if isinstance(inputs, Mapping):
                inputs = self.optimized.signature.unaliased(inputs)
            require_input_names(inputs, list(self._sources))
        arrays: dict[int, Array] = {}
        for name, source in self._sources.items():
            arrays[len(arrays)] = as_input(name, inputs[name], source)
        results: dict[str, Array] = {}
        targets: dict[int, Array] = {}
        for name, result in self._results.items():
            results[name] = targets[len(targets)] = np.empty(result.shape, result.dtype)
        self.runtime.execute(memory, arrays, targets, observer=observer)
        aliases = self.optimized.signature.output_aliases
        return _AliasedOutputs(results, aliases) if aliases else results

    def run_kept(self, memory: WorkingMemHandle, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A run on just the inputs and outputs that `memory` does not keep."""
        sources, declared = list(self._sources), list(self._results.items())
        arrays = {at: inputs[sources[at]] for at in memory.bound_inputs}
        results: dict[str, Array] = {}
        targets: dict[int, Array] = {}
        for at in memory.bound_outputs:
            name, result = declared[at]
            results[name] = targets[at] = np.empty(result.shape, result.dtype)
        self.runtime.execute(memory, arrays, targets)
        return self._in_declared_types(results)

    @np.errstate(invalid="ignore")
    def _in_declared_types(self, results: dict[str, Array]) -> dict[str, Array]:
        for name, dtype in self.optimized.signature.small_types.items():
            if name in results:
                results[name] = results[name].astype(dtype)
        return results

    def on_device(
        self,
        inputs: Mapping[str, TensorHandle] | None = None,
        outputs: Mapping[str, TensorHandle] | None = None,
    ) -> ResidentRun:
        """A run whose inputs and outputs stay on the device, with a working memory of its own.

        The caller may supply handles, such as another run's outputs. The rest are allocated.
        """
        network_id = self.loaded_for(MemorySource.DEVICE)
        inputs = self.optimized.signature.unaliased(inputs or {})
        return ResidentRun(self.runtime, network_id, self.optimized, inputs, outputs or {})


class _AliasedOutputs(dict[str, Array]):
    """Outputs that can also be looked up by the names that the model's signature gives them."""

    def __init__(self, outputs: Mapping[str, Array], aliases: Mapping[str, str]) -> None:
        super().__init__(outputs)
        self._aliases = aliases

    def __missing__(self, alias: str) -> Array:
        return self[self._aliases[alias]]
