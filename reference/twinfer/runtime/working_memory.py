"""The memory and handles that one inference at a time runs in."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar

from twinfer.backends.base import Backend
from twinfer.backends.workload import WorkingMemDescriptor
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.importing import adoptable
from twinfer.tensors.storage import BufferSlice, DeviceBuffer, MemorySource
from twinfer.uncopyable import Uncopyable

if TYPE_CHECKING:
    from twinfer.runtime.execution import Recording

Coordinate: TypeAlias = tuple[int, int]
"""A descriptor's index, and a slot in it."""

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class InputMemDescriptorCoords:
    layer_binding_id: int
    input_slot_coords: Sequence[Coordinate] = ()
    """The readers."""
    handle: TensorHandle | None = None
    """The input's handle, needed only if nothing reads it."""


@dataclass(frozen=True)
class OutputMemDescriptorCoords:
    layer_binding_ids: Sequence[int]
    output_slot_coords: Coordinate | None
    """The producer, or None for an input or a constant that is also an output."""
    input_slot_coords: Sequence[Coordinate] = ()


@dataclass(frozen=True)
class TensorMemory:
    """`size` bytes at `offset` in the buffer of a bin."""

    bin: int
    offset: int
    size: int


@dataclass(frozen=True)
class BinAllocator:
    """The backend and size of each bin."""

    bins: Sequence[tuple[Backend, int]] = ()

    def allocate(self) -> list[DeviceBuffer]:
        return [backend.create_buffer(size) for backend, size in self.bins]


Allocator: TypeAlias = Callable[[Sequence[tuple[Backend, int]]], BinAllocator]
"""Makes the allocator of one working memory, from the backend and size of each bin."""


class Connection:
    """An assignable reference to one slot of a descriptor."""

    def __init__(self, slots: list[TensorHandle], slot: int) -> None:
        self._slots, self._slot = slots, slot

    @property
    def handle(self) -> TensorHandle:
        return self._slots[self._slot]

    @handle.setter
    def handle(self, handle: TensorHandle) -> None:
        self._slots[self._slot] = handle


class WorkingMemHandle(Uncopyable):
    """Distinct handles run concurrently; calls on one take turns."""

    def __init__(
        self,
        network_id: int,
        input_layer_info: Sequence[InputMemDescriptorCoords] = (),
        output_layer_info: Sequence[OutputMemDescriptorCoords] = (),
        descriptors: Sequence[WorkingMemDescriptor] = (),
        descriptor_map: Mapping[int, WorkingMemDescriptor] | None = None,
        memory_manager: BinAllocator | None = None,
        tensor_memory: Sequence[TensorMemory] = (),
        managed_handles: Sequence[TensorHandle] = (),
        unmanaged_handles: Sequence[TensorHandle] = (),
        own_handles: Sequence[TensorHandle] = (),
    ) -> None:
        if len(tensor_memory) != len(managed_handles):
            raise ArgumentError("tensor_memory and managed_handles differ in length")
        self.lock = threading.RLock()
        self.buffers: list[DeviceBuffer] = []
        """One for each bin, while allocated."""
        self.recording: Recording | None = None
        """The runtime's way to repeat the latest run."""
        self._network_id = network_id
        self._descriptors = list(descriptors)
        self._descriptor_map = dict(descriptor_map or {})
        self._memory_manager = memory_manager or BinAllocator()
        self._managed = list(zip(managed_handles, tensor_memory))
        self._unmanaged = list(unmanaged_handles)
        self._own = list(own_handles)
        """Those that lie outside the bins, less any that are kept."""
        self._is_allocated = False
        self._inputs: dict[int, tuple[TensorHandle, list[Connection]]] = {}
        self._outputs: dict[int, tuple[TensorHandle, list[Connection]]] = {}
        for source in input_layer_info:
            slots = self._connect(None, source.input_slot_coords)
            self._inputs[source.layer_binding_id] = (source.handle or _held(slots), slots)
        for sink in output_layer_info:
            slots = self._connect(sink.output_slot_coords, sink.input_slot_coords)
            self._outputs.update(dict.fromkeys(sink.layer_binding_ids, (_held(slots), slots)))
        self._singly_bound = [
            sink.layer_binding_ids[0]
            for sink in output_layer_info
            if len(sink.layer_binding_ids) == 1 and sink.output_slot_coords is not None
        ]
        self._binding_ids = [*self._inputs, *self._outputs]
        self.bound_inputs, self.bound_outputs = sorted(self._inputs), sorted(self._outputs)
        """The ids for which a run takes memory: all but those that are kept."""

    def get_network_id(self) -> int:
        return self._network_id

    def is_allocated(self) -> bool:
        return self._is_allocated

    def allocate(self) -> None:
        """Obtain one buffer for each bin, and give each managed handle its slice."""
        with self.lock:
            if self._is_allocated:
                return
            for handle, _ in self._managed:
                handle.get_tensor().storage.require("import_memory")
            buffers = self._memory_manager.allocate()
            pieces = [_piece(buffers, memory, handle) for handle, memory in self._managed]
            for (handle, _), piece in zip(self._managed, pieces):
                handle.import_memory(piece, MemorySource.DEVICE)
            for handle in self._own:
                if handle.get_tensor().storage.memory is None:
                    handle.allocate()
            self.buffers, self._is_allocated = buffers, True

    def free(self) -> None:
        with self.lock:
            if not self._is_allocated:
                return
            handles = [*(handle for handle, _ in self._managed), *self._own]
            for handle in handles:
                handle.get_tensor().storage.require("free")
            for handle in handles:
                handle.free()
            self.buffers, self.recording, self._is_allocated = [], None, False

    def keep_input(self, binding_id: int, memory: BufferSlice) -> None:
        """Let an input of `Home.OWN` lie in `memory`. Runs read it there, and take none for it."""
        self._keep(self.get_input_handle(binding_id), memory)
        self.bound_inputs.remove(binding_id)

    def keep_output(self, binding_id: int, memory: BufferSlice) -> None:
        """The same for an output, which runs leave in `memory`."""
        self._keep(self.get_output_handle(binding_id), memory)
        self.bound_outputs.remove(binding_id)

    def _keep(self, handle: TensorHandle, memory: BufferSlice) -> None:
        if handle not in self._own:
            raise BindingError(f"{handle} has no buffer of its own in the plan, or is kept already")
        handle.import_memory(memory, MemorySource.DEVICE)
        self._own.remove(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def get_working_mem_descriptor(self, guid: int) -> WorkingMemDescriptor:
        if guid not in self._descriptor_map:
            raise ArgumentError(f"no layer with guid {guid!r} has a descriptor")
        return self._descriptor_map[guid]

    def get_working_mem_descriptor_at(self, index: int) -> WorkingMemDescriptor:
        """In execution order, without input and constant layers."""
        if index not in range(len(self._descriptors)):
            raise ArgumentError(f"there are {len(self._descriptors)} descriptors, so no {index!r}")
        return self._descriptors[index]

    def get_input_handle(self, binding_id: int) -> TensorHandle:
        """The binding's own handle, whatever is swapped in."""
        return _bound(self._inputs, binding_id, "input")[0]

    def get_output_handle(self, binding_id: int) -> TensorHandle:
        return _bound(self._outputs, binding_id, "output")[0]

    def get_input_connections(self, binding_id: int) -> list[Connection]:
        return _bound(self._inputs, binding_id, "input")[1]

    def get_output_connection(self, binding_id: int) -> list[Connection]:
        """The producer's slot first, then the readers'."""
        return _bound(self._outputs, binding_id, "output")[1]

    def mem_sync_outputs(self) -> None:
        """Bring the memory behind each singly bound output's current handle up to date."""
        with self.lock:
            for binding_id in self._singly_bound:
                handle = self.get_output_connection(binding_id)[0].handle
                handle.map()
                handle.unmap()

    def get_binding_id_vector(self) -> list[int]:
        """The live list of this run's binding ids: the inputs', then the outputs'."""
        return self._binding_ids

    def validate_binding_ids(self) -> None:
        ids, count = self._binding_ids, len(self.bound_inputs)
        inputs, outputs = dict.fromkeys(self.bound_inputs), dict.fromkeys(self.bound_outputs)
        if len(ids) != count + len(outputs):
            raise BindingError(f"expected {count + len(outputs)} ids, not {len(ids)}")
        parts = (ids[:count], inputs, "input"), (ids[count:], outputs, "output")
        for given, known, side in parts:
            if known.keys() == set(given):
                continue
            for binding_id in given:
                _bound(known, binding_id, side)
            repeated = next(binding_id for binding_id in given if given.count(binding_id) > 1)
            raise BindingError(f"{side} {repeated} is bound more than once")

    def _connect(
        self, producer: Coordinate | None, readers: Sequence[Coordinate]
    ) -> list[Connection]:
        at = self.get_working_mem_descriptor_at
        written = [Connection(at(producer[0]).outputs, producer[1])] if producer else []
        return written + [Connection(at(index).inputs, slot) for index, slot in readers]


def _piece(
    buffers: Sequence[DeviceBuffer], memory: TensorMemory, handle: TensorHandle
) -> Array | BufferSlice:
    """The slice for `handle`, checked so that its import cannot fail."""
    if memory.bin not in range(len(buffers)):
        raise ArgumentError(f"there are {len(buffers)} bins, so no bin {memory.bin}")
    piece, tensor = buffers[memory.bin].slice(memory.offset, memory.size), handle.get_tensor()
    return adoptable(piece, MemorySource.DEVICE, tensor.info(), tensor.backend)


def _held(connections: Sequence[Connection]) -> TensorHandle:
    if not connections:
        raise ArgumentError("a binding needs a handle or at least one slot")
    return connections[0].handle


def _bound(bindings: Mapping[int, _Entry], binding_id: int, side: str) -> _Entry:
    if binding_id not in bindings:
        raise BindingError(f"there is no {side} with binding id {binding_id!r}")
    return bindings[binding_id]
