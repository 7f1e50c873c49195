"""The OpenCL twin's map states."""

from twinfer.errors import StateError
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.storage import BufferSlice, Claim, State, Storage
from twinfer_accel.devices.device import Device
from twinfer_accel.devices.driver import Process
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.emulated import create_buffer
from twinfer_accel.memory.extent import Extent

_EMPTY = (State.CREATED, State.FREED)
_BACKED = (State.ALLOCATED, State.IMPORTED)
_NEEDS = {
    "manage": _EMPTY,
    "allocate": (*_EMPTY, State.MANAGED),
    "import_memory": (*_EMPTY, State.IMPORTED),
    "unimport": (State.IMPORTED,),
    "free": (*_BACKED, State.FREED),
}


def buffer_of(memory: BufferSlice) -> Buffer:
    assert isinstance(memory.buffer, Buffer)
    return memory.buffer


def storage_of(handle: TensorHandle) -> "OpenCLStorage":
    storage = handle.get_tensor().storage
    assert isinstance(storage, OpenCLStorage)
    return storage


def _disjoint(a: Claim, b: Claim) -> bool:
    if not (a.region and b.region):
        return False
    return any(
        p + m <= q or q + n <= p or not (m and n)
        for p, m, q, n in zip(a.region.origin, a.region.shape, b.region.origin, b.region.shape)
    )


class OpenCLStorage(Storage):
    def __init__(self, device: Device) -> None:
        self._device = device
        self._phase = State.CREATED
        self.version = object()
        """Replaced whenever the tensor gains or loses its bytes."""
        self._pending: set[Claim] = set()
        self._maps: dict[Claim, Extent] = {}
        """Every open map, pending or complete."""

    def state(self, claim: Claim) -> State:
        if claim in self._pending:
            return State.MAP_PENDING
        return State.MAPPED if claim in self._maps else self._phase

    def is_mapped(self) -> bool:
        return bool(self._maps)

    def require(self, call: str) -> None:
        if self.is_mapped():
            raise StateError(f"cannot {call}: the tensor, or a window on it, is mapped")
        if self._phase not in _NEEDS[call]:
            raise StateError(f"cannot {call} a tensor that is {self._phase.name}")

    def manage(self) -> None:
        self.require("manage")
        self._become(State.MANAGED, None)

    def allocate(self, size: int) -> None:
        self.require("allocate")
        pooled = self._phase is State.MANAGED
        memory = None if pooled else create_buffer(self._device, size).slice(0, size)
        self._become(State.ALLOCATED, memory)

    def lend(self, memory: BufferSlice | None) -> None:
        self._become(self._phase, memory)

    def import_memory(self, memory: Array | BufferSlice) -> None:
        self.require("import_memory")
        if not isinstance(memory, BufferSlice):
            memory = create_buffer(self._device, memory.size, memory).slice(0, memory.size)
        self._become(State.IMPORTED, memory)

    def unimport(self) -> None:
        self.require("unimport")
        self._become(State.CREATED, None)

    def free(self) -> None:
        self.require("free")
        self._become(State.FREED, None)

    def map(self, claim: Claim, blocking: bool) -> None:
        memory = self._unmapped(claim, "map")
        buffer = buffer_of(memory)
        extent = Extent(memory.offset, memory.offset + memory.size, claim.info, self.version)
        with buffer.lock:
            buffer.open(extent)
            self._device.epoch = object()
        self._pending.add(claim)
        self._maps[claim] = extent
        if blocking:
            self.wait(claim)

    def wait(self, claim: Claim) -> None:
        buffer = self._buffer_mapped_by(claim, "wait for")
        with buffer.lock:
            buffer.wait(self._maps[claim])
        self._pending.discard(claim)

    def unmap(self, claim: Claim) -> None:
        buffer = self._buffer_mapped_by(claim, "unmap")
        with buffer.lock:
            buffer.close(self._maps[claim])
        del self._maps[claim]
        self._pending.discard(claim)

    def mapped_bytes(self) -> Array:
        memory = self.memory
        assert memory is not None
        return buffer_of(memory).host[memory.offset : memory.offset + memory.size]

    def kernel_access(self, claim: Claim) -> BufferSlice:
        return self._unmapped(claim, "run a kernel on")

    def __del__(self) -> None:
        if self.memory and not Process.is_forked:
            for claim in list(self._maps):
                self.unmap(claim)
            if buffer_of(self.memory).is_mirror:
                buffer_of(self.memory).settle()

    def _unmapped(self, claim: Claim, action: str) -> BufferSlice:
        if self.memory is None:
            why = "its group is not acquired" if self._phase in _BACKED else self._phase.name
            raise StateError(f"cannot {action} a tensor that has no storage ({why})")
        if not self._maps:
            return self.memory
        for held in list(self._maps):
            if held is claim or not _disjoint(claim, held):
                raise StateError(f"cannot {action} a region that is mapped")
        return self.memory

    def _buffer_mapped_by(self, claim: Claim, action: str) -> Buffer:
        if self.memory is None or claim not in self._maps:
            raise StateError(f"cannot {action} a tensor that is {self._phase.name}")
        return buffer_of(self.memory)

    def _become(self, phase: State, memory: BufferSlice | None) -> None:
        if self.memory:
            buffer_of(self.memory).settle()
        self._phase, self.memory = phase, memory
        self.version = self._device.epoch = object()
