"""The reference backend."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from twinfer.backends.base import Backend
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Lifetime, PlannedTensor, Step
from twinfer.backends.workload import Stream, WorkingMemDescriptor, Workload
from twinfer.graph.ops import Op
from twinfer.graph.types import Array
from twinfer.numpy_backend.lifetimes import derive_lifetimes
from twinfer.numpy_backend.operators import evaluate
from twinfer.numpy_backend.storage import HostBuffer, HostStorage, bytes_of
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.storage import DeviceBuffer, Storage


class NumpyWorkload(Workload):
    """Evaluates a group's components one by one, each rounded to its destination's type."""

    def bind(self, descriptor: WorkingMemDescriptor, stream: Stream) -> Callable[[], None]:
        return partial(self._run, descriptor)

    def evaluate(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        return evaluate(op, operands)

    def _run(self, descriptor: WorkingMemDescriptor) -> None:
        self.require_layouts(descriptor)
        types = self.group.context.types
        values = {
            tensor: _elements(handle).astype(types[tensor].dtype, copy=False)
            for tensor, handle in zip(self.inputs, descriptor.inputs)
        }
        targets = dict(zip(self.outputs, map(_elements, descriptor.outputs)))
        for component in self.group.components:
            operands = [values[tensor] for tensor in component.sources]
            values.update(zip(component.destinations, self.evaluate(component.op, operands)))
        with np.errstate(over="ignore"):
            for tensor, target in targets.items():
                np.copyto(target, values[tensor])


def _elements(handle: TensorHandle) -> Array:
    tensor = handle.get_tensor()
    return tensor.info().elements(bytes_of(tensor.kernel_access()))


class NumpyBackend(Backend):
    """Runs on the host, whatever device is named."""

    name = "reference"
    is_exact = True

    def __init__(self, device: str | int | None = None) -> None:
        super().__init__()

    @property
    def device_name(self) -> str:
        return f"NumPy {np.__version__}"

    @property
    def device_class(self) -> str:
        return "host"

    def create_buffer(self, size: int) -> DeviceBuffer:
        return HostBuffer.poisoned(size)

    def owns(self, buffer: DeviceBuffer) -> bool:
        return isinstance(buffer, HostBuffer)

    def create_storage(self) -> Storage:
        return HostStorage()

    def lifetimes(
        self, steps: Sequence[Step], tensors: Mapping[str, PlannedTensor], in_place: bool
    ) -> list[Lifetime]:
        derived = derive_lifetimes(steps, tensors)
        return [life for life in derived if tensors[life.roots[0]].backend is self]

    def write_code(self, group: KernelComponentGroup) -> str:
        def listed(tensors: Sequence[int]) -> str:
            return ", ".join(f"t{tensor}" for tensor in tensors)

        body = (
            f"    [{listed(c.destinations)}] = evaluate({c.op!r}, [{listed(c.sources)}])"
            for c in group.components
        )
        head, tail = f"def kernel({listed(group.inputs)}):", f"    return [{listed(group.outputs)}]"
        return "\n".join([head, *body, tail, ""])

    def create_workloads(self, groups: Sequence[KernelComponentGroup]) -> list[Workload]:
        return [NumpyWorkload(group, group.inputs) for group in groups]
