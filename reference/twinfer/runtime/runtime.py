"""The runtime: loads networks and executes them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from twinfer.backends.plan import Plan
from twinfer.backends.registry import default_backend
from twinfer.compiler.optimize import OptimizedNetwork, optimize
from twinfer.errors import ArgumentError, StateError
from twinfer.graph.network import Network
from twinfer.placement.blocks import MemBlock, MemoryStrategy
from twinfer.runtime.bindings import Bindings
from twinfer.runtime.execution import Observer
from twinfer.runtime.loaded import DebugCallback, LoadedNetwork
from twinfer.runtime.runner import NetworkRunner
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.importing import as_source
from twinfer.tensors.storage import MemorySource

if TYPE_CHECKING:
    from twinfer.backends.base import Backend

_network_ids = itertools.count()


class Runtime:
    """A binding id is the position of an input or an output in the network's list."""

    def __init__(self, backend: "Backend | None" = None) -> None:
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
        sources = as_source(input_source), as_source(output_source)
        loaded = LoadedNetwork(next(_network_ids), optimized, *sources, strategy)
        self._runners[loaded.id] = NetworkRunner(loaded)
        return loaded.id

    def unload_network(self, network_id: int) -> None:
        self._runner(network_id).unload()
        del self._runners[network_id]

    def get_plan(self, network_id: int) -> Plan:
        return self._runner(network_id).loaded.plan

    def create_memory_profile(self, network_id: int) -> list[MemBlock]:
        return self.get_plan(network_id).create_memory_profile()

    def create_working_mem_handle(self, network_id: int) -> WorkingMemHandle:
        return self._runner(network_id).loaded.create_working_mem_handle()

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
        loaded = self._runner(network_id).loaded
        if not loaded.optimized.debug:
            raise StateError("a debug callback needs a network optimised with debug=True")
        loaded.debug_callback = fn

    def _runner(self, network_id: int) -> NetworkRunner:
        if network_id not in self._runners:
            raise ArgumentError(f"no network with id {network_id!r} is loaded")
        return self._runners[network_id]
