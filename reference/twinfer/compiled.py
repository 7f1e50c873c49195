"""A thin convenience over the runtime: arrays in and out by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from twinfer.backends.base import Backend
from twinfer.errors import BindingError
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.memory.blocks import MemoryStrategy
from twinfer.passes import PASSES, ROUNDING_PASSES
from twinfer.runtime.execution import Observer
from twinfer.runtime.optimize import Options, optimize
from twinfer.runtime.plan import Plan
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.info import TensorInfo


def options_for(backends: Sequence[Backend], precision: str = "float32") -> Options:
    """What `load` uses: an exact backend gets no pass that changes rounding."""
    left_out = ROUNDING_PASSES if all(backend.is_exact for backend in backends) else ()
    return Options(precision=precision, passes=[name for name in PASSES if name not in left_out])


class CompiledModel:
    """A network of fixed shapes that is ready to run, from any number of threads."""

    def __init__(
        self,
        network: Network,
        backends: Sequence[Backend],
        options: Options | None = None,
        strategy: MemoryStrategy | None = None,
    ) -> None:
        self.network = network
        """The model as imported."""
        self.optimized = optimize(network, backends, options=options or options_for(backends))
        self.inputs = {name: TensorInfo.of(network.types[name]) for name in network.inputs}
        self.outputs = {
            name: TensorInfo.of(network.types[tensor]) for name, tensor in network.outputs.items()
        }
        self._results = [network.types[tensor] for tensor in network.outputs.values()]
        self._runtime = backends[0].create_runtime()
        self._id = self._runtime.load_network(self.optimized, strategy=strategy)
        self._idle = [self.create_working_mem_handle()]

    @property
    def plan(self) -> Plan:
        return self._runtime.get_plan(self._id)

    def create_working_mem_handle(self) -> WorkingMemHandle:
        return self._runtime.create_working_mem_handle(self._id)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, as new arrays."""
        try:
            memory = self._idle.pop()
        except IndexError:
            memory = self.create_working_mem_handle()
        try:
            return self.run_in(memory, inputs)
        finally:
            self._idle.append(memory)

    def run_in(
        self, memory: WorkingMemHandle, inputs: Mapping[str, Any], observer: Observer | None = None
    ) -> dict[str, Array]:
        """`run`, in a working memory of the caller's choice."""
        names = self.network.inputs
        require_input_names(inputs, names)
        results = [np.empty(result.shape, result.dtype) for result in self._results]
        arrays = [as_array(name, inputs[name]) for name in names]
        self._runtime.execute(memory, enumerate(arrays), enumerate(results), observer=observer)
        return dict(zip(self.network.outputs, results))


def as_array(name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise BindingError(f"input {name!r} is not an array: {error}") from None


def require_input_names(inputs: Mapping[str, Any], names: Sequence[str]) -> None:
    if not isinstance(inputs, Mapping):
        raise BindingError(f"inputs are a dictionary of arrays under the names {list(names)}")
    if inputs.keys() != set(names):
        problems = [f"there is no input called {name!r}" for name in inputs if name not in names]
        problems += [f"input {name!r} is missing" for name in names if name not in inputs]
        raise BindingError(f"{'; '.join(problems)} (the model's inputs are {list(names)})")
