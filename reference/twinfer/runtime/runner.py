"""One run: binds the caller's memory, executes, and leaves the working memory as it was."""

import itertools
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from twinfer.backends.plan import Step, StepKind
from twinfer.errors import BindingError
from twinfer.graph.types import Array, DType, Shape
from twinfer.runtime.bindings import Bindings, Imported, PreImported, as_pairs, require_array
from twinfer.runtime.execution import DebugCallback, Execution, Observer, copy_between
from twinfer.runtime.loaded import LoadedNetwork
from twinfer.runtime.working_memory import Connection, WorkingMemHandle
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.importing import share_bytes
from twinfer.tensors.storage import MemorySource

_Pairs = Sequence[tuple[int, Any]]
_Ready = Sequence[Imported]


class NetworkRunner:
    """Runs one loaded network on any of its working-memory handles."""

    def __init__(self, loaded: LoadedNetwork) -> None:
        self.loaded = loaded
        self.debug_callback: DebugCallback | None = None
        self.imported_inputs = PreImported(loaded, "input")
        self.imported_outputs = PreImported(loaded, "output")
        self._executions: WeakKeyDictionary[WorkingMemHandle, Execution] = WeakKeyDictionary()
        self._output_names = tuple(loaded.network.outputs)
        copied = (StepKind.TRANSFER, StepKind.OUTPUT)
        mapped = {name for step in loaded.layers if step.kind in copied for name in step.inputs}
        self._maps_inputs = not mapped.isdisjoint(loaded.input_tensors)
        self._mapping_inputs = threading.RLock()
        """Runs may share a pre-imported input, but only one at a time can map it."""
        self._imports = bool(loaded.input_source or loaded.output_source)
        types = loaded.network.types
        self._input_types = [(types[x].shape, types[x].dtype) for x in loaded.input_tensors]
        self._output_types = [(types[x].shape, types[x].dtype) for x in loaded.output_tensors]
        self._is_recordable = loaded.network.constants.keys().isdisjoint(loaded.output_tensors)

    @cached_property
    def built_in_memory(self) -> WorkingMemHandle:
        return self.loaded.create_working_mem_handle()

    def unload(self) -> None:
        if "built_in_memory" in vars(self):
            self.built_in_memory.free()

    def execute(
        self,
        memory: WorkingMemHandle,
        inputs: Bindings,
        outputs: Bindings,
        pre_imported_inputs: Sequence[int],
        pre_imported_outputs: Sequence[int],
        observer: Observer | None,
    ) -> None:
        if self.debug_callback:
            observer = partial(_debug, self.debug_callback, observer)
        with memory.lock:
            if self._imports or len(pre_imported_inputs) or len(pre_imported_outputs):
                try:
                    ready_inputs = self.imported_inputs.hold(pre_imported_inputs, memory)
                    ready_outputs = self.imported_outputs.hold(pre_imported_outputs, memory)
                    ready = ready_inputs, ready_outputs
                    if observer or inputs or outputs or not self._replay_resident(memory, *ready):
                        self._run(memory, inputs, outputs, *ready, observer)
                finally:
                    self.imported_inputs.release(memory)
                    self.imported_outputs.release(memory)
                return
            has_run = False
            if observer is None:
                has_run = self._replay_at_once(memory, inputs, outputs)
            if not has_run:
                self._run(memory, inputs, outputs, (), (), observer)

    def _replay_resident(self, memory: WorkingMemHandle, inputs: _Ready, outputs: _Ready) -> bool:
        """Repeat a run on the same pre-imported handles, and return whether that was possible."""
        recording, handles = memory.recording, [x.handle for x in (*inputs, *outputs)]
        return bool(
            recording and handles and recording.resident == handles and recording.run((), ())
        )

    def _replay_at_once(
        self, memory: WorkingMemHandle, inputs: Bindings, outputs: Bindings
    ) -> bool:
        """Give the usual call, dictionaries of fitting arrays, straight to the recording.

        Returns whether that ran it.
        """
        if not (memory.recording and type(inputs) is type(outputs) is dict):
            return False
        sources = _in_order(inputs, memory.bound_inputs, self._input_types)
        targets = _in_order(outputs, memory.bound_outputs, self._output_types)
        if sources is None or targets is None:
            return False
        for array in targets:
            if not array.flags.writeable:
                return False
        memory.get_binding_id_vector()[:] = [*inputs, *outputs]
        return memory.recording.run(sources, targets)

    def _run(
        self,
        memory: WorkingMemHandle,
        inputs: Bindings,
        outputs: Bindings,
        ready_inputs: _Ready,
        ready_outputs: _Ready,
        observer: Observer | None,
    ) -> None:
        inputs = as_pairs(inputs) + [entry[:2] for entry in ready_inputs]
        outputs = as_pairs(outputs) + [entry[:2] for entry in ready_outputs]
        self._validate_ids(memory, inputs, outputs)
        self._validate_arrays(inputs, outputs)
        memory.allocate()
        execution, loaded = self._execution(memory), self.loaded
        inputs.sort()
        with ExitStack() as undo:
            if ready_inputs and self._maps_inputs:
                undo.enter_context(self._mapping_inputs)
            if loaded.input_source:
                self._import_inputs(memory, inputs, ready_inputs, undo)
            copies = self._bind_outputs(memory, outputs, ready_outputs, undo)
            copies_to_handles = bool(loaded.output_source and copies)
            may_replay = self._is_recordable and observer is None and not copies_to_handles
            has_run = False
            if may_replay and memory.recording and not memory.recording.resident:
                uploads = [] if loaded.input_source else [array for _, array in inputs]
                has_run = memory.recording.run(uploads, [array for _, array in sorted(copies)])
            if not has_run:
                memory.recording = None
                try:
                    self._start(memory, execution, inputs, ready_inputs, observer)
                    execution.run(observer)
                    self._deliver(memory, execution, copies)
                finally:
                    execution.finish()
                if may_replay:
                    memory.recording = execution.record(memory)
            if loaded.output_source is MemorySource.MALLOC:
                memory.mem_sync_outputs()
        ready = [entry.handle for entry in (*ready_inputs, *ready_outputs)]
        is_on_device = loaded.input_source is loaded.output_source is MemorySource.DEVICE
        if memory.recording and is_on_device and len(ready) == len(inputs) + len(outputs):
            memory.recording.stand_for(ready)

    def _execution(self, memory: WorkingMemHandle) -> Execution:
        if memory not in self._executions:
            self._executions[memory] = Execution(self.loaded, memory)
        return self._executions[memory]

    def _validate_ids(self, memory: WorkingMemHandle, inputs: _Pairs, outputs: _Pairs) -> None:
        sides = (inputs, memory.bound_inputs, "inputs"), (outputs, memory.bound_outputs, "outputs")
        for given, tensors, side in sides:
            if len(given) != len(tensors):
                raise BindingError(f"the network has {len(tensors)} {side}, but got {len(given)}")
        memory.get_binding_id_vector()[:] = [pair[0] for pair in (*inputs, *outputs)]
        memory.validate_binding_ids()

    def _validate_arrays(self, inputs: _Pairs, outputs: _Pairs) -> None:
        loaded, types = self.loaded, self.loaded.network.types
        if loaded.input_source != MemorySource.DEVICE:
            for binding_id, array in inputs:
                name = loaded.input_tensors[binding_id]
                require_array(array, types[name], f"input {name!r}")
        if loaded.output_source != MemorySource.DEVICE:
            for binding_id, array in outputs:
                what = f"output {self._output_names[binding_id]!r}"
                require_array(array, types[loaded.output_tensors[binding_id]], what)
                if not array.flags.writeable:
                    raise BindingError(f"{what} is read-only")
        if loaded.output_source:
            imported = inputs if loaded.input_source else ()
            pairs = (*itertools.combinations(outputs, 2), *itertools.product(outputs, imported))
            for (binding_id, array), (_, other) in pairs:
                if share_bytes(array, other):
                    name = self._output_names[binding_id]
                    raise BindingError(f"output {name!r} shares memory with another binding")

    def _import_inputs(
        self, memory: WorkingMemHandle, inputs: _Pairs, ready: _Ready, undo: ExitStack
    ) -> None:
        swapped = {entry.binding_id: entry.handle for entry in ready}
        for binding_id, array in inputs:
            if binding_id in swapped:
                _swap(memory.get_input_connections(binding_id), swapped[binding_id], undo)
            else:
                handle = memory.get_input_handle(binding_id)
                _import_for_run(handle, array, self.loaded.input_source, undo)

    def _start(
        self,
        memory: WorkingMemHandle,
        execution: Execution,
        inputs: _Pairs,
        ready: _Ready,
        observer: Observer | None,
    ) -> None:
        """In the plan's order, since a later input may take the bytes of one that nothing reads."""
        swapped = {entry.binding_id: entry.handle for entry in ready}
        for binding_id, array in inputs:
            handle = swapped.get(binding_id) or memory.get_input_handle(binding_id)
            if not self.loaded.input_source:
                execution.stream(handle).upload(handle, array)
            if observer:
                observer(self.loaded.plan.steps[binding_id], [handle])

    def _bind_outputs(
        self, memory: WorkingMemHandle, outputs: _Pairs, ready: _Ready, undo: ExitStack
    ) -> _Pairs:
        """Import or swap in what can be written directly, and return what must be copied."""
        loaded, source = self.loaded, self.loaded.output_source
        if not source:
            return outputs

        swapped = {entry.binding_id: entry.handle for entry in ready}
        copies = []
        for binding_id, array in outputs:
            tensor, handle = loaded.output_tensors[binding_id], swapped.get(binding_id)
            if not loaded.is_imported(tensor) or tensor in loaded.input_tensors:
                target = handle or self.imported_outputs.adopt(binding_id, array)
                copies.append((binding_id, target))
            elif handle:
                _swap(memory.get_output_connection(binding_id), handle, undo)
            else:
                _import_for_run(memory.get_output_handle(binding_id), array, source, undo)
        return copies

    def _deliver(self, memory: WorkingMemHandle, execution: Execution, copies: _Pairs) -> None:
        loaded = self.loaded
        for binding_id, target in copies:
            constant = loaded.network.constants.get(loaded.output_tensors[binding_id])
            handle = memory.get_output_connection(binding_id)[0].handle
            # A constant's handle is shared by all threads, so no run may map it.
            if not isinstance(target, TensorHandle):
                if constant is None:
                    execution.stream(handle).download(handle, target)
                else:
                    np.copyto(target, constant)
            elif constant is None:
                copy_between(handle, target)
            else:
                with target.mapped() as elements:
                    np.copyto(elements, constant)


def _debug(
    callback: DebugCallback, observer: Observer | None, step: Step, handles: list[TensorHandle]
) -> None:
    if step.kind is not StepKind.INPUT:
        for slot, handle in enumerate(handles):
            callback(step.guid, slot, handle)
    if observer:
        observer(step, handles)


def _in_order(
    arrays: dict[int, Any], ids: Sequence[int], types: Sequence[tuple[Shape, DType]]
) -> list[Array] | None:
    """The arrays by binding id, if there is just one of the right type for each."""
    ordered = []
    for binding_id in ids:
        array, (shape, dtype) = arrays.get(binding_id), types[binding_id]
        if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
            return None
        ordered.append(array)
    return ordered if len(ordered) == len(arrays) else None


def _import_for_run(handle: TensorHandle, data: Any, source: MemorySource, undo: ExitStack) -> None:
    handle.import_memory(data, source)
    undo.callback(handle.unimport)


def _swap(connections: Sequence[Connection], handle: TensorHandle, undo: ExitStack) -> None:
    for connection in connections:
        undo.callback(setattr, connection, "handle", connection.handle)
        connection.handle = handle
