"""Treats every byte of working memory as a guard, except those that a step may write."""

from collections.abc import Iterator, Sequence

import numpy as np

from twinfer.backends.plan import Plan
from twinfer.graph.types import Array
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer.tensors.info import TensorInfo
from twinfer.tensors.storage import POISON, MemorySource


class ArenaWatch:
    """Sees the buffers of an allocated working memory through handles of its own."""

    def __init__(self, plan: Plan, memory: WorkingMemHandle) -> None:
        self._plan = plan
        self._handles = []
        for bin_, buffer in zip(plan.bins, memory.buffers):
            factory = plan.backend_of(bin_.mem_blocks[0]).tensor_handle_factory
            handle = factory.create_tensor_handle(TensorInfo([buffer.size], "uint8"), False)
            handle.import_memory(buffer, MemorySource.DEVICE)
            self._handles.append(handle)
        self._expected = [np.empty(buffer.size, np.uint8) for buffer in memory.buffers]

    def poison(self) -> None:
        for handle, expected in zip(self._handles, self._expected):
            expected[:] = POISON
            with handle.mapped() as data:
                data[:] = POISON

    def close(self) -> None:
        """Let go of the buffers."""
        self._handles, self._expected = [], []

    def stray_writes(
        self, written: Sequence[str], position: int, sweeps: bool
    ) -> Iterator[tuple[int, str | None]]:
        """For each buffer that changed outside `written`: how many bytes, and a live victim.

        Unless it `sweeps`, it looks only at the bytes that the next step may write, since that
        would hide a change. Any other change waits for a later sweep.
        """
        following = self._plan.steps[position + 1]
        upcoming = (*following.outputs, *following.workspace)
        for index, (handle, expected) in enumerate(zip(self._handles, self._expected)):
            with handle.mapped() as data:
                for pair in self._bytes_of(written, index, data):
                    np.copyto(*pair)
                at_risk = self._bytes_of(upcoming, index, data)
                if not sweeps and all(np.array_equal(*pair) for pair in at_risk):
                    continue
                if np.array_equal(data.view(np.uint64), expected.view(np.uint64)):
                    continue
                changed = np.flatnonzero(data != expected)
                expected[:] = data
            yield len(changed), self._live_tensor(index, int(changed[0]), position)

    def _bytes_of(
        self, names: Sequence[str], index: int, data: Array
    ) -> Iterator[tuple[Array, Array]]:
        """The expected and the actual bits of each of these tensors that lies in buffer `index`."""
        for tensor in map(self._plan.tensors.__getitem__, names):
            place = self._plan.placements.get(tensor.root)
            if place is None or place.bin != index:
                continue
            extent = slice(place.offset, place.offset + tensor.info.total_size)
            ours, theirs = self._expected[index][extent], data[extent]
            if tensor.parent is not None:
                bits = f"u{tensor.info.data_type.itemsize}"
                ours, theirs = (tensor.info.elements(raw).view(bits) for raw in (ours, theirs))
            yield ours, theirs

    def _live_tensor(self, index: int, offset: int, position: int) -> str | None:
        plan = self._plan
        for block in plan.bins[index].mem_blocks:
            root = plan.lifetimes[block.index].roots[-1]
            is_live = block.start_of_life <= position <= block.end_of_life
            if is_live and 0 <= offset - block.offset < plan.tensors[root].info.total_size:
                return root
        return None
