"""The reference backend."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from twinfer.backends.base import Backend
from twinfer.backends.fusion.stream import KernelComponentGroup
from twinfer.backends.plan import Lifetime, PlannedTensor, Step
from twinfer.backends.workload import Stream, WorkingMemDescriptor, Workload
from twinfer.errors import HalfOverflowError, OperandError
from twinfer.graph.ops import Op, Recur
from twinfer.graph.types import Array
from twinfer.numpy_backend.lifetimes import derive_lifetimes
from twinfer.numpy_backend.operators import evaluate
from twinfer.numpy_backend.operators.recurrence import recur
from twinfer.numpy_backend.storage import HostBuffer, HostStorage, bytes_of
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.storage import DeviceBuffer, Storage


class NumpyStream(Stream):
    """Keeps an overflow of half until `finish`, so that an observer still sees every step."""

    def __init__(self) -> None:
        self.overflows: list[HalfOverflowError] = []

    def finish(self) -> None:
        overflows, self.overflows = self.overflows, []
        if overflows:
            raise overflows[0]


class NumpyWorkload(Workload):
    """Evaluates a group's components one by one, each rounded to its destination's type."""

    def bind(self, descriptor: WorkingMemDescriptor, stream: Stream) -> Callable[[], None]:
        assert isinstance(stream, NumpyStream)
        return partial(self._run, descriptor, stream)

    def evaluate(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        """A subclass that overrides this also gets each primitive in a loop's cell."""
        if isinstance(op, Recur):
            return [recur(op, operands, self.evaluate)]
        return evaluate(op, operands)

    def _run(self, descriptor: WorkingMemDescriptor, stream: NumpyStream) -> None:
        self.require_layouts(descriptor)
        types = self.group.context.types
        values = {
            tensor: _elements(handle).astype(types[tensor].dtype, copy=False)
            for tensor, handle in zip(self.inputs, descriptor.inputs)
        }
        targets = dict(zip(self.outputs, map(_elements, descriptor.outputs)))
        for component in self.group.components:
            operands = [values[tensor] for tensor in component.sources]
            try:
                results = self.evaluate(component.op, operands)
            except OperandError as error:
                raise error.at(component.origin) from None
            values.update(zip(component.destinations, results))
        for tensor, target in targets.items():
            self._store(tensor, values[tensor], target, stream)

    def _store(self, tensor: int, value: Array, target: Array, stream: NumpyStream) -> None:
        context = self.group.context
        is_narrowed = target.dtype != context.types[tensor].dtype
        # The value may be a view of the target's bytes, so look at it first.
        was_finite = is_narrowed and np.isfinite(value)
        with np.errstate(over="ignore"):
            np.copyto(target, value)
        if is_narrowed and (was_finite & np.isinf(target)).any():
            origin = self.group.policy.graph.producers[tensor].origin
            stream.overflows.append(HalfOverflowError.of(context.model_name(tensor)).at(origin))


def _elements(handle: TensorHandle) -> Array:
    tensor = handle.get_tensor()
    return tensor.info().elements(bytes_of(tensor.kernel_access()))


class NumpyBackend(Backend):
    """Runs on the host, whatever device is named."""

    name = "reference"
    is_exact = True
    runs_loops = True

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

    def create_stream(self) -> Stream:
        return NumpyStream()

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
