"""Runs whose inputs and outputs stay on the device."""

import weakref
from collections.abc import Mapping

from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.errors import BindingError
from twinfer.graph.types import TensorType
from twinfer.runtime.execution import Observer
from twinfer.runtime.runtime import Runtime
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import BufferSlice


class ResidentRun:
    """Made by `on_device`. `inputs` and `outputs` are handles, by name, that `run` never copies.

    They keep their contents from one run to the next. Map one to write or read it.
    """

    def __init__(
        self,
        runtime: Runtime,
        network_id: int,
        optimized: OptimizedNetwork,
        inputs: Mapping[str, TensorHandle],
        outputs: Mapping[str, TensorHandle],
    ) -> None:
        network = optimized.network
        self.inputs = _handles(optimized, "input", {name: name for name in network.inputs}, inputs)
        self.outputs = _handles(optimized, "output", network.outputs, outputs)
        self._runtime, self.memory = runtime, runtime.create_working_mem_handle(network_id)
        self._input_ids = runtime.import_inputs(network_id, _slices(self.inputs))
        weakref.finalize(self, runtime.clear_imported_inputs, network_id, self._input_ids)
        self._output_ids = runtime.import_outputs(network_id, _slices(self.outputs))
        weakref.finalize(self, runtime.clear_imported_outputs, network_id, self._output_ids)
        self._tensors = [x.get_tensor() for x in (*self.inputs.values(), *self.outputs.values())]

    def run(self, observer: Observer | None = None) -> None:
        """Run once, and wait until the outputs are complete. No handle may be mapped."""
        for tensor in self._tensors:
            tensor.kernel_access()
        self._runtime.execute(
            self.memory, (), (), self._input_ids, self._output_ids, observer=observer
        )


def _handles(
    optimized: OptimizedNetwork,
    side: str,
    tensors: Mapping[str, str],
    given: Mapping[str, TensorHandle],
) -> dict[str, TensorHandle]:
    """A handle for each input or output: the one that is `given`, or else a new one."""
    for name in given:
        if name not in tensors:
            raise BindingError(f"there is no {side} called {name!r}")
    handles = {}
    for name, tensor in tensors.items():
        declared = optimized.network.types[tensor]
        if name in given:
            _require_dense(f"{side} {name!r}", given[name], declared)
            handles[name] = given[name]
        else:
            factory = optimized.owner(tensor).tensor_handle_factory
            handles[name] = factory.create_tensor_handle(TensorInfo.of(declared), False)
            handles[name].allocate()
    return handles


def _require_dense(what: str, handle: TensorHandle, expected: TensorType) -> None:
    if not isinstance(handle, TensorHandle):
        raise BindingError(f"{what} must be a TensorHandle, not {type(handle).__name__}")
    info, dense = handle.get_tensor().info(), TensorInfo.of(expected)
    found = (info.shape, info.data_type, info.total_size, handle.get_parent())
    if found != (dense.shape, dense.data_type, dense.total_size, None):
        raise BindingError(f"{what} must be {expected} without padding, not {handle}")


def _slices(handles: Mapping[str, TensorHandle]) -> list[tuple[int, BufferSlice]]:
    return list(enumerate(handle.get_tensor().kernel_access() for handle in handles.values()))
