"""Memory reuse for hand-built tensors."""

from typing import Self
from weakref import WeakKeyDictionary

from twinfer.errors import ArgumentError, StateError
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.pools import MemoryManager, Pool
from twinfer.tensors.tensor import Tensor
from twinfer.uncopyable import Uncopyable


class MemoryGroup(Uncopyable):
    """Tensors whose lifetimes do not overlap share a blob.

    A lifetime runs from `manage` to the tensor's `allocate`. The tensors have storage only
    between `acquire` and `release`, or inside a `with` block. An associated tensor that is
    allocated without `manage` has declared no lifetime, so it shares its blob with no other.
    """

    def __init__(self, manager: MemoryManager | None = None) -> None:
        self._manager = manager or MemoryManager()
        self._blob_sizes: list[int] = []
        self._vacated: list[int] = []
        self._blobs: WeakKeyDictionary[Tensor, int] = WeakKeyDictionary()
        self._open: WeakKeyDictionary[Tensor, bool] = WeakKeyDictionary()
        """For each open lifetime, whether its end vacates the blob."""
        self._pool: Pool | None = None

    def manage(self, tensor: Tensor | TensorHandle) -> None:
        """Open the tensor's lifetime, in the most recently vacated blob or a new one."""
        held = tensor.get_tensor() if isinstance(tensor, TensorHandle) else tensor
        held.allocator().manage(self)

    def acquire(self) -> None:
        """Wait for a free pool, and give each tensor its part of it."""
        if self._pool is not None:
            raise StateError("the memory group is already acquired")
        if self._open:
            raise StateError("cannot acquire a memory group while a lifetime is open")
        bins = self._manager.lifetime_manager.place(self._blob_sizes)
        places = {
            block.index: (index, bin_.mem_size, block.offset)
            for index, bin_ in enumerate(bins)
            for block in bin_.mem_blocks
        }
        self._pool = self._manager.pool_manager.lock_pool()
        try:
            for tensor, blob in self._blobs.items():
                index, size, offset = places[blob]
                buffer = self._pool.buffer(tensor.backend, index, size)
                tensor.storage.lend(buffer.slice(offset, tensor.info().total_size))
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Return the pool. The tensors' contents are lost."""
        if self._pool is None:
            raise StateError("the memory group is not acquired")
        if any(tensor.storage.is_mapped() for tensor in self._blobs):
            raise StateError("cannot release a memory group while one of its tensors is mapped")
        for tensor in self._blobs:
            tensor.storage.lend(None)
        pool, self._pool = self._pool, None
        self._manager.pool_manager.unlock_pool(pool)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _open_lifetime(self, tensor: Tensor, shares: bool) -> None:
        if self._pool is not None:
            raise StateError("cannot open a lifetime while the memory group is acquired")
        member = next(iter(self._blobs), tensor)
        if member.backend is not tensor.backend:
            raise ArgumentError("the tensors of one memory group must share a backend")
        if not (shares and self._vacated):
            self._vacated.append(len(self._blob_sizes))
            self._blob_sizes.append(0)
        self._blobs[tensor] = self._vacated.pop()
        self._open[tensor] = shares

    def _close_lifetime(self, tensor: Tensor) -> None:
        blob = self._blobs[tensor]
        self._blob_sizes[blob] = max(self._blob_sizes[blob], tensor.info().total_size)
        if self._open.pop(tensor):
            self._vacated.append(blob)

    def _forget(self, tensor: Tensor) -> None:
        del self._blobs[tensor]
