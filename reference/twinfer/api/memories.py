"""The working memory of `model.run`: one set of buffers for each thread, whatever the shapes."""

from dataclasses import dataclass, field
from functools import partial

from twinfer.runtime.runtime import Runtime
from twinfer.runtime.working_memory import BinAllocator, WorkingMemHandle
from twinfer.tensors.pools import Pool
from twinfer.tensors.storage import DeviceBuffer


@dataclass(frozen=True)
class _FromPool(BinAllocator):
    pool: Pool = field(default_factory=Pool)

    def allocate(self) -> list[DeviceBuffer]:
        return [self.pool.buffer(backend, at, size) for at, (backend, size) in enumerate(self.bins)]


class SharedMemory:
    """Buffers that grow to the largest plan, and a handle on them for each loaded network."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._handles: dict[int, WorkingMemHandle] = {}

    def handle(self, runtime: Runtime, network_id: int) -> WorkingMemHandle:
        if network_id not in self._handles:
            # The new plan may replace a buffer, and the others would keep the old one alive.
            for handle in self._handles.values():
                handle.free()
            allocator = partial(_FromPool, pool=self._pool)
            self._handles[network_id] = runtime.create_working_mem_handle(network_id, allocator)
        return self._handles[network_id]
