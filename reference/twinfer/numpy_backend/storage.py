"""The reference's storage: host bytes, and the state table as a table."""

import numpy as np

from twinfer.errors import BindingError, DeviceError, StateError
from twinfer.graph.types import Array
from twinfer.tensors.info import Region
from twinfer.tensors.storage import POISON, BufferSlice, Claim, DeviceBuffer, State, Storage

CREATED, MANAGED, ALLOCATED, IMPORTED, MAP_PENDING, MAPPED, FREED = State

TRANSITIONS: dict[str, dict[State, State | None]] = {
    "manage": {CREATED: MANAGED, FREED: MANAGED},
    "allocate": {CREATED: ALLOCATED, MANAGED: ALLOCATED, FREED: ALLOCATED},
    "import_memory": {CREATED: IMPORTED, IMPORTED: IMPORTED, FREED: IMPORTED},
    "unimport": {IMPORTED: CREATED},
    "map": {ALLOCATED: MAPPED, IMPORTED: MAPPED},
    "map(False)": {ALLOCATED: MAP_PENDING, IMPORTED: MAP_PENDING},
    "wait": {MAP_PENDING: MAPPED, MAPPED: MAPPED},
    "unmap": {MAP_PENDING: None, MAPPED: None},
    "free": {ALLOCATED: FREED, IMPORTED: FREED, FREED: FREED},
    "kernel": {ALLOCATED: ALLOCATED, IMPORTED: IMPORTED},
}
"""The state after each legal call. None is the state before the map."""


class HostBuffer(DeviceBuffer):
    def __init__(self, data: Array) -> None:
        super().__init__(data.size)
        self.data = data
        self.open_maps = 0

    @classmethod
    def poisoned(cls, size: int) -> "HostBuffer":
        try:
            return cls(np.full(size, POISON, np.uint8))
        except (MemoryError, ValueError):
            raise DeviceError(f"out of memory for a buffer of {size} bytes") from None

    def driver_maps(self) -> int:
        return min(self.open_maps, 1)


def _host_buffer(memory: BufferSlice) -> HostBuffer:
    if not isinstance(memory.buffer, HostBuffer):
        raise BindingError("the tensor is not on the reference backend")
    return memory.buffer


def bytes_of(memory: BufferSlice) -> Array:
    return _host_buffer(memory).data[memory.offset : memory.offset + memory.size]


def overlap(a: Region | None, b: Region | None) -> bool:
    """Whether two regions of one root share an element. None is the whole root."""
    if a is None or b is None:
        return True
    return all(max(x.start, y.start) < min(x.stop, y.stop) for x, y in zip(a.slices, b.slices))


class HostStorage(Storage):
    def __init__(self) -> None:
        self._state = CREATED
        self._maps: dict[Claim, State] = {}

    def state(self, claim: Claim) -> State:
        return self._maps.get(claim, self._state)

    def _after(self, call: str, claim: Claim) -> State:
        state = self.state(claim)
        if state not in TRANSITIONS[call]:
            raise StateError(f"{call} is not legal on a tensor that is {state.name}")
        if claim not in self._maps and any(
            overlap(claim.region, held.region) for held in [*self._maps]
        ):
            raise StateError(f"{call} is not legal over a region that is mapped")
        return TRANSITIONS[call][state] or self._state

    def require(self, call: str) -> None:
        self._after(call, Claim())

    def manage(self) -> None:
        self._state = self._after("manage", Claim())

    def allocate(self, size: int) -> None:
        after = self._after("allocate", Claim())
        if self._state is not MANAGED:
            self.memory = HostBuffer.poisoned(size).slice(0, size)
        self._state = after

    def lend(self, memory: BufferSlice | None) -> None:
        self.memory = memory

    def import_memory(self, memory: Array | BufferSlice) -> None:
        self._state = self._after("import_memory", Claim())
        if not isinstance(memory, BufferSlice):
            memory = HostBuffer(memory).slice(0, memory.size)
        self.memory = memory

    def unimport(self) -> None:
        self._state, self.memory = self._after("unimport", Claim()), None

    def free(self) -> None:
        self._state, self.memory = self._after("free", Claim()), None

    def map(self, claim: Claim, blocking: bool) -> None:
        after = self._after("map" if blocking else "map(False)", claim)
        _host_buffer(self._held()).open_maps += 1
        self._maps[claim] = after

    def wait(self, claim: Claim) -> None:
        self._maps[claim] = self._after("wait", claim)

    def unmap(self, claim: Claim) -> None:
        self._after("unmap", claim)
        _host_buffer(self._held()).open_maps -= 1
        del self._maps[claim]

    def mapped_bytes(self) -> Array:
        return bytes_of(self._held())

    def is_mapped(self) -> bool:
        return bool(self._maps)

    def kernel_access(self, claim: Claim) -> BufferSlice:
        self._after("kernel", claim)
        return self._held()

    def __del__(self) -> None:
        if self._maps:
            _host_buffer(self._held()).open_maps -= len(self._maps)

    def _held(self) -> BufferSlice:
        if self.memory is None:
            raise StateError("the tensor has storage only while its memory group is acquired")
        return self.memory
