"""Runs whose inputs and outputs stay on the device."""

import weakref
from collections.abc import Mapping

from twinfer.compiler.assignment import OptimizedNetwork
from twinfer.errors import BindingError
from twinfer.graph.types import TensorType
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
        given: Mapping[str, TensorHandle],
    ) -> None:
        network = optimized.network
        for name, handle in given.items():
            if name not in network.inputs:
                raise BindingError(f"there is no input called {name!r}")
            _require_dense(name, handle, network.types[name])
        self.inputs = {x: given.get(x) or _allocated(optimized, x) for x in network.inputs}
        self.outputs = {name: _allocated(optimized, x) for name, x in network.outputs.items()}
        self._runtime, self._memory = runtime, runtime.create_working_mem_handle(network_id)
        self._input_ids = runtime.import_inputs(network_id, _slices(self.inputs))
        weakref.finalize(self, runtime.clear_imported_inputs, network_id, self._input_ids)
        self._output_ids = runtime.import_outputs(network_id, _slices(self.outputs))
        weakref.finalize(self, runtime.clear_imported_outputs, network_id, self._output_ids)
        self._tensors = [x.get_tensor() for x in (*self.inputs.values(), *self.outputs.values())]

    def run(self) -> None:
        """Run once, and wait until the outputs are complete. No handle may be mapped."""
        for tensor in self._tensors:
            tensor.kernel_access()
        self._runtime.execute(self._memory, (), (), self._input_ids, self._output_ids)


def _require_dense(name: str, handle: TensorHandle, expected: TensorType) -> None:
    if not isinstance(handle, TensorHandle):
        raise BindingError(f"input {name!r} must be a TensorHandle, not {type(handle).__name__}")
    info, dense = handle.get_tensor().info(), TensorInfo.of(expected)
    found = (info.shape, info.data_type, info.total_size, handle.get_parent())
    if found != (dense.shape, dense.data_type, dense.total_size, None):
        raise BindingError(f"input {name!r} must be {expected} without padding, not {handle}")


def _allocated(optimized: OptimizedNetwork, tensor: str) -> TensorHandle:
    factory = optimized.owners.get(tensor, optimized.backends[0]).tensor_handle_factory
    handle = factory.create_tensor_handle(TensorInfo.of(optimized.network.types[tensor]), False)
    handle.allocate()
    return handle


def _slices(handles: Mapping[str, TensorHandle]) -> list[tuple[int, BufferSlice]]:
    return list(enumerate(handle.get_tensor().kernel_access() for handle in handles.values()))
