"""The runtime: loads networks and executes them."""

import itertools
from collections.abc import Iterable, Sequence

from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.backends.registry import default_backend
from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer.errors import ArgumentError, MemoryImportError, StateError
from twinfer.graph.network import Network
from twinfer.placement.blocks import MemBlock, MemoryStrategy
from twinfer.runtime.bindings import Bindings
from twinfer.runtime.execution import DebugCallback, Observer
from twinfer.runtime.loaded import LoadedNetwork, fill_constants
from twinfer.runtime.runner import NetworkRunner
from twinfer.runtime.working_memory import Allocator, BinAllocator, WorkingMemHandle
from twinfer.tensors.importing import as_source
from twinfer.tensors.storage import MemorySource

_network_ids = itertools.count()


class Runtime:
    """A binding id is the position of an input or an output in the network's list."""

    def __init__(self, backend: Backend | None = None) -> None:
        self.backend = backend or default_backend()
        self._runners: dict[int, NetworkRunner] = {}

    def load_network(
        self,
        net: OptimizedNetwork | Network,
        input_source: MemorySource | None = MemorySource.UNDEFINED,
        output_source: MemorySource | None = MemorySource.UNDEFINED,
        strategy: MemoryStrategy | None = None,
    ) -> int:
        """Plan, compile and fill the constants. A plain network is optimised for this backend.

        With a source set, each run imports the caller's memory instead of copying it.
        """
        optimized = optimize(net, [self.backend]) if isinstance(net, Network) else net
        inputs, outputs = as_source(input_source), as_source(output_source)
        _require_source(inputs, optimized, optimized.network.inputs)
        _require_source(outputs, optimized, optimized.network.outputs.values())
        loads = [runner.loaded for runner in list(self._runners.values())]
        plan = make_plan(
            optimized,
            strategy,
            imports_inputs=bool(inputs),
            imports_outputs=bool(outputs),
            earlier=next((x.plan for x in reversed(loads) if x.optimized is optimized), None),
        )
        return self.load_plan(optimized, plan, inputs, outputs)

    def load_plan(
        self,
        optimized: OptimizedNetwork,
        plan: Plan,
        inputs: MemorySource = MemorySource.UNDEFINED,
        outputs: MemorySource = MemorySource.UNDEFINED,
    ) -> int:
        """`load_network`, for a plan that has already been made for these sources."""
        network_id, constants = next(_network_ids), fill_constants(plan, optimized)
        loaded = LoadedNetwork(network_id, optimized, inputs, outputs, plan, constants)
        self._runners[network_id] = NetworkRunner(loaded)
        return network_id

    def unload_network(self, network_id: int) -> None:
        self._runner(network_id).unload()
        del self._runners[network_id]

    def get_plan(self, network_id: int) -> Plan:
        return self._runner(network_id).loaded.plan

    def create_memory_profile(self, network_id: int) -> list[MemBlock]:
        return self.get_plan(network_id).create_memory_profile()

    def create_working_mem_handle(
        self, network_id: int, allocator: Allocator = BinAllocator
    ) -> WorkingMemHandle:
        return self._runner(network_id).loaded.create_working_mem_handle(allocator)

    def execute(
        self,
        handle: WorkingMemHandle,
        inputs: Bindings,
        outputs: Bindings,
        pre_imported_inputs: Sequence[int] = (),
        pre_imported_outputs: Sequence[int] = (),
        *,
        observer: Observer | None = None,
    ) -> None:
        """Run once in `handle`, and fill the arrays of `outputs`.

        `observer` sees each step of the real plan as it completes.
        """
        self._runner(handle.get_network_id()).execute(
            handle, inputs, outputs, pre_imported_inputs, pre_imported_outputs, observer
        )

    def enqueue_workload(
        self,
        network_id: int,
        inputs: Bindings,
        outputs: Bindings,
        pre_imported_inputs: Sequence[int] = (),
        pre_imported_outputs: Sequence[int] = (),
    ) -> None:
        """`execute` on the network's built-in handle."""
        handle = self._runner(network_id).built_in_memory
        self.execute(handle, inputs, outputs, pre_imported_inputs, pre_imported_outputs)

    def import_inputs(self, network_id: int, tensors: Bindings) -> list[int]:
        """Import memory once for many runs. The ids returned are never reused."""
        return self._runner(network_id).imported_inputs.add(tensors)

    def import_outputs(self, network_id: int, tensors: Bindings) -> list[int]:
        return self._runner(network_id).imported_outputs.add(tensors)

    def clear_imported_inputs(self, network_id: int, ids: Iterable[int]) -> None:
        self._runner(network_id).imported_inputs.clear(ids)

    def clear_imported_outputs(self, network_id: int, ids: Iterable[int]) -> None:
        self._runner(network_id).imported_outputs.clear(ids)

    def register_debug_callback(self, network_id: int, fn: DebugCallback | None) -> None:
        """`fn(guid, slot, handle)` sees each layer output."""
        runner = self._runner(network_id)
        if not runner.loaded.optimized.debug:
            raise StateError("a debug callback needs a network optimised with debug=True")
        runner.debug_callback = fn

    def _runner(self, network_id: int) -> NetworkRunner:
        if network_id not in self._runners:
            raise ArgumentError(f"no network with id {network_id!r} is loaded")
        return self._runners[network_id]


def _require_source(
    source: MemorySource, optimized: OptimizedNetwork, tensors: Iterable[str]
) -> None:
    for backend in map(optimized.owner, tensors):
        if source and not source & backend.import_flags:
            raise MemoryImportError(f"backend {backend.name!r} cannot import from {source!r}")


Backend.runtime_class = Runtime
