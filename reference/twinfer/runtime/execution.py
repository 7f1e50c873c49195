"""The workloads of a network, bound to the handles of one working memory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from twinfer.backends.plan import Step, StepKind
from twinfer.backends.workload import Replay, Stream, WorkingMemDescriptor
from twinfer.errors import ExecutionError, OperandError, TwinferError
from twinfer.graph.ops import Transfer
from twinfer.graph.types import Array
from twinfer.runtime.loaded import LoadedNetwork
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.handles import TensorHandle

Observer = Callable[[Step, list[TensorHandle]], None]
"""Called after each step other than the outputs, with the handles that the step wrote."""
DebugCallback = Callable[[int, int, TensorHandle], None]
"""Called with the guid, the slot and the handle of each computed layer's output."""


class Recording:
    """A stream's replay of a run, and the descriptors that it is true to."""

    def __init__(
        self, backend: StorageBackend, descriptors: Sequence[WorkingMemDescriptor], replay: Replay
    ) -> None:
        self._backend, self._replay = backend, replay
        # As plain dictionaries of lists, all descriptors compare in one step of the interpreter.
        self._slots = [vars(descriptor) for descriptor in descriptors]
        self._recorded = self._snapshot()
        self.resident: Sequence[TensorHandle] = ()
        """The pre-imported handles that it runs on, although no descriptor holds them."""

    def stand_for(self, resident: Sequence[TensorHandle]) -> None:
        """Call this once those handles are swapped out again. Later runs need not swap them in."""
        self.resident, self._recorded = resident, self._snapshot()

    def _snapshot(self) -> list[dict[str, list[TensorHandle]]]:
        return [{side: [*x] for side, x in slots.items()} for slots in self._slots]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """Repeat the run with these arrays, unless anything has changed or is watching.

        Returns whether it ran.
        """
        backend = self._backend
        if backend.log is not None or backend.uses_shifting:
            return False
        try:
            if self._slots != self._recorded:
                return False
            return self._replay.run(inputs, outputs)
        except TwinferError:
            raise
        except Exception as error:
            raise ExecutionError(f"a repeated run failed: {error}") from error


class Execution:
    """Bound once; a run is then a loop of calls."""

    def __init__(self, loaded: LoadedNetwork, memory: WorkingMemHandle) -> None:
        self._loaded = loaded
        self._streams: dict[StorageBackend, Stream] = {
            backend: backend.create_stream() for backend in loaded.optimized.backends
        }
        self._steps = [
            (step, descriptor, self._bind(step, descriptor))
            for index, step in enumerate(loaded.layers)
            if step.kind is not StepKind.OUTPUT
            for descriptor in [memory.get_working_mem_descriptor_at(index)]
        ]

    def stream(self, handle: TensorHandle) -> Stream:
        return self._streams[handle.get_tensor().backend]

    def finish(self) -> None:
        """Wait for every stream, even if one of them raises."""
        with ExitStack() as streams:
            for stream in self._streams.values():
                streams.callback(stream.finish)

    def run(self, observer: Observer | None) -> None:
        """Queue every step."""
        owners = self._loaded.optimized.owners
        waits = self._loaded.optimized.options.wait_after_each_step
        for step, descriptor, launch in self._steps:
            try:
                launch()
                if waits:
                    self.finish()
                if owners[step.outputs[0]].uses_shifting:
                    for handle in descriptor.outputs:
                        handle.get_tensor().shift()
            except OperandError:
                raise
            except Exception as error:
                nodes = ", ".join(map(repr, step.origin))
                raise ExecutionError(f"{step.label} ({nodes}) failed: {error}") from error
            if observer:
                observer(step, descriptor.outputs)

    def record(self, memory: WorkingMemHandle) -> Recording | None:
        """Of the run that has just finished, with its copies of inputs and outputs."""
        loaded = self._loaded
        if len(self._streams) > 1 or loaded.optimized.options.wait_after_each_step:
            return None
        ((backend, stream),) = self._streams.items()
        launches = [launch for step, _, launch in self._steps if step.kind is not StepKind.VIEW]
        uploads = [] if loaded.input_source else memory.bound_inputs
        downloads = [] if loaded.output_source else memory.bound_outputs
        replay = stream.record(
            launches,
            [memory.get_input_handle(binding_id) for binding_id in uploads],
            [memory.get_output_connection(binding_id)[0].handle for binding_id in downloads],
        )
        descriptors = map(memory.get_working_mem_descriptor_at, range(len(loaded.layers)))
        return Recording(backend, list(descriptors), replay) if replay else None

    def _bind(self, step: Step, descriptor: WorkingMemDescriptor) -> Callable[[], None]:
        if step.workload:
            return step.workload.bind(descriptor, self.stream(descriptor.outputs[0]))
        if step.kind is StepKind.VIEW:
            return lambda: None
        if step.nodes[0].op == Transfer(imported=True):
            return partial(_publish, descriptor)
        return lambda: copy_between(descriptor.inputs[0], descriptor.outputs[0])


def copy_between(source: TensorHandle, target: TensorHandle) -> None:
    with source.mapped() as values, target.mapped() as elements:
        np.copyto(elements, values)


def _publish(descriptor: WorkingMemDescriptor) -> None:
    """Both handles import the same host memory, which a map brings up to date."""
    descriptor.inputs[0].map()
    descriptor.inputs[0].unmap()
