"""The workloads of a network, bound to the handles of one working memory."""

from collections.abc import Callable
from functools import partial

import numpy as np

from twinfer.backends.workload import Stream, WorkingMemDescriptor
from twinfer.errors import ExecutionError
from twinfer.graph.ops import Transfer
from twinfer.runtime.loaded import LoadedNetwork
from twinfer.runtime.plan import Step, StepKind
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.handles import TensorHandle

Observer = Callable[[Step, list[TensorHandle]], None]
"""Called after each step other than the outputs, with the handles that the step wrote."""


class Execution:
    """Bound once; a run is then a loop of calls."""

    def __init__(self, loaded: LoadedNetwork, memory: WorkingMemHandle) -> None:
        self._loaded = loaded
        self._streams = {backend: backend.create_stream() for backend in loaded.optimized.backends}
        self._steps = [
            (step, descriptor, self._bind(step, descriptor))
            for index, step in enumerate(loaded.layers)
            if step.kind is not StepKind.OUTPUT
            for descriptor in [memory.get_working_mem_descriptor_at(index)]
        ]

    def stream(self, handle: TensorHandle) -> Stream:
        return self._streams[handle.get_tensor().backend]

    def finish(self) -> None:
        for stream in self._streams.values():
            stream.finish()

    def run(self, observer: Observer | None) -> None:
        """Queue every step."""
        callback, owners = self._loaded.debug_callback, self._loaded.optimized.owners
        waits = self._loaded.optimized.options.wait_after_each_step
        for step, descriptor, launch in self._steps:
            try:
                launch()
                if waits:
                    self.finish()
                if owners[step.outputs[0]].uses_shifting:
                    for handle in descriptor.outputs:
                        handle.get_tensor().shift()
            except Exception as error:
                nodes = ", ".join(map(repr, step.origin))
                raise ExecutionError(f"{step.label} ({nodes}) failed: {error}") from error
            if callback:
                for slot, handle in enumerate(descriptor.outputs):
                    callback(step.guid, slot, handle)
            if observer:
                observer(step, descriptor.outputs)

    def _bind(self, step: Step, descriptor: WorkingMemDescriptor) -> Callable[[], None]:
        if step.kind is StepKind.KERNEL:
            stream = self.stream(descriptor.outputs[0])
            return self._loaded.workloads[step.guid].bind(descriptor, stream)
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
