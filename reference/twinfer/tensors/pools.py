"""The memory behind memory groups: how blobs become buffers, and pools of those buffers."""

import threading
from collections.abc import Sequence

from twinfer.errors import ArgumentError
from twinfer.placement.blocks import MemBin, MemBlock, MemoryStrategy, align
from twinfer.placement.strategies import ConstantMemoryStrategy, GreedyOffsetStrategy
from twinfer.tensors.backend import StorageBackend
from twinfer.tensors.storage import DeviceBuffer


class LifetimeManager:
    """Places a group's blobs, which are all live at once, largest first."""

    def __init__(self, strategy: MemoryStrategy) -> None:
        self._strategy = strategy

    def place(self, blob_sizes: Sequence[int]) -> list[MemBin]:
        blocks = [MemBlock(0, 0, align(size), 0, blob) for blob, size in enumerate(blob_sizes)]
        return self._strategy.optimize(sorted(blocks, key=lambda block: -block.mem_size))


class BlobLifetimeManager(LifetimeManager):
    """A buffer for each blob."""

    def __init__(self) -> None:
        super().__init__(ConstantMemoryStrategy())


class OffsetLifetimeManager(LifetimeManager):
    """All blobs end to end in one buffer."""

    def __init__(self) -> None:
        super().__init__(GreedyOffsetStrategy())


class Pool:
    """Buffers that grow to fit whichever group holds them."""

    def __init__(self) -> None:
        self._buffers: dict[int, DeviceBuffer] = {}

    def buffer(self, backend: StorageBackend, index: int, size: int) -> DeviceBuffer:
        held = self._buffers.get(index)
        if held is None or held.size < size or not backend.owns(held):
            held = self._buffers[index] = backend.create_buffer(size)
        return held


class PoolManager:
    """So many groups can hold memory at once; the next one waits."""

    def __init__(self, num_pools: int = 1) -> None:
        if num_pools < 1:
            raise ArgumentError(f"a pool manager needs at least one pool, not {num_pools}")
        self._free = [Pool() for _ in range(num_pools)]
        self._available = threading.Semaphore(num_pools)

    def lock_pool(self) -> Pool:
        self._available.acquire()
        return self._free.pop()

    def unlock_pool(self, pool: Pool) -> None:
        self._free.append(pool)
        self._available.release()


class MemoryManager:
    """What memory groups share."""

    def __init__(
        self,
        lifetime_manager: LifetimeManager | None = None,
        pool_manager: PoolManager | None = None,
    ) -> None:
        self.lifetime_manager = lifetime_manager or OffsetLifetimeManager()
        self.pool_manager = pool_manager or PoolManager()
