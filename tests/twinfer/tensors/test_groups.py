"""Memory groups, lifetime managers and pools."""

import threading

import pytest

import twinfer
from support.handles import NEGATE, created, holding, ramp, read, run_kernel, write
from twinfer import (
    ArgumentError,
    BlobLifetimeManager,
    MemoryGroup,
    MemoryManager,
    OffsetLifetimeManager,
    PoolManager,
    State,
    StateError,
)


def managed(backend, group, *shape):
    handle = created(backend, shape or (2, 3))
    handle.set_memory_group(group)
    handle.manage()
    return handle


def member(backend, group, *shape):
    handle = managed(backend, group, *shape)
    handle.allocate()
    return handle


def place(handle):
    memory = handle.get_tensor().storage.memory
    return memory.buffer, memory.offset


def test_a_member_has_storage_only_while_the_group_is_acquired(backend):
    group = MemoryGroup()
    handle, source = member(backend, group), holding(backend, ramp(2, 3))
    for _ in range(2):
        assert handle.state is State.ALLOCATED
        for access in (
            handle.map,
            handle.get_tensor().gc_buffer,
            lambda: run_kernel(NEGATE, [source], handle),
        ):
            with pytest.raises(StateError):
                access()
        group.acquire()
        run_kernel(NEGATE, [source], handle)
        assert read(handle).sum() == -21
        group.release()


def test_the_most_recently_vacated_blob_is_taken_and_grows(backend):
    group = MemoryGroup(MemoryManager(BlobLifetimeManager()))
    first, second = managed(backend, group, 16), managed(backend, group, 16)
    first.allocate()
    second.allocate()
    third, fourth, fifth = (managed(backend, group, size) for size in (64, 8, 32))
    for handle in (third, fourth, fifth):
        handle.allocate()
    with group:
        assert (place(third), place(fourth)) == (place(second), place(first))
        assert [place(handle)[0].size for handle in (second, fifth, first)] == [256, 128, 64]


def test_blobs_become_buffers_largest_first():
    bins = BlobLifetimeManager().place([64, 256, 128])
    assert [(b.mem_blocks[0].index, b.mem_size) for b in bins] == [(1, 256), (2, 128), (0, 64)]


def test_offsets_are_end_to_end_and_aligned(backend):
    group = MemoryGroup(MemoryManager(OffsetLifetimeManager()))
    handles = [managed(backend, group, size) for size in (17, 3, 1)]
    for handle in handles:
        handle.allocate()
    with group:
        buffer = handles[0].get_tensor().gc_buffer()
        assert list(map(place, handles)) == [(buffer, 0), (buffer, 128), (buffer, 192)]
        assert buffer.size == 256


def test_a_group_manages_tensors_and_handles(backend):
    group, tensor, handle = MemoryGroup(), created(backend).get_tensor(), created(backend)
    group.manage(tensor)
    group.manage(handle)
    assert tensor.state is handle.state is State.MANAGED


def test_associated_tensors_draw_on_the_group_without_sharing_bytes(backend):
    group = MemoryGroup()
    earlier = member(backend, group)
    tensors = [created(backend).get_tensor() for _ in range(2)]
    for tensor in tensors:
        tensor.associate_memory_group(group)
        tensor.allocator().allocate()
        with pytest.raises(StateError):
            tensor.map()
    everyone = [earlier, *tensors]
    with group:
        for value, tensor in enumerate(everyone):
            write(tensor, value)
        assert [read(tensor).max() for tensor in everyone] == [0, 1, 2]


def test_association_is_with_one_group_and_before_storage(backend):
    group, tensor = MemoryGroup(), created(backend).get_tensor()
    tensor.associate_memory_group(group)
    for misuse in (
        lambda: tensor.associate_memory_group(MemoryGroup()),
        lambda: MemoryGroup().manage(tensor),
        lambda: holding(backend, ramp(2)).get_tensor().associate_memory_group(group),
    ):
        with pytest.raises(StateError):
            misuse()
    assert tensor.state is State.CREATED


def test_misuse_is_refused_and_changes_nothing(backend):
    group = MemoryGroup()
    with pytest.raises(StateError, match="not acquired"):
        group.release()
    handle = managed(backend, group)
    with pytest.raises(StateError, match="lifetime is open"):
        group.acquire()
    handle.allocate()
    late = created(backend)
    with group:
        with pytest.raises(StateError, match="already acquired"):
            group.acquire()
        with pytest.raises(StateError, match="acquired"):
            group.manage(late)
        assert late.state is State.CREATED
        for mapped in (handle, twinfer.SubTensorHandle(handle, (1, 1), (0, 0))):
            mapped.map(False)
            with pytest.raises(StateError, match="mapped"):
                group.release()
            mapped.unmap()
        write(handle, 1)


def test_a_freed_member_leaves_the_group(backend):
    group = MemoryGroup()
    handle = member(backend, group)
    with group:
        handle.free()
        handle.allocate()
        write(handle, 3)
    assert (read(handle) == 3).all()


def test_one_group_serves_one_backend(backend):
    group = MemoryGroup()
    handle = member(backend, group)
    with pytest.raises(ArgumentError):
        group.manage(created(twinfer.backend("reference")))
    with group:
        write(handle, 1)


def test_acquire_waits_for_a_free_pool(backend):
    manager = MemoryManager(pool_manager=PoolManager(2))
    groups = [MemoryGroup(manager) for _ in range(3)]
    handles = [member(backend, group) for group in groups]
    groups[0].acquire()
    groups[1].acquire()
    vacated = place(handles[1])
    assert place(handles[0]) != vacated
    waiter = threading.Thread(target=groups[2].acquire, daemon=True)
    waiter.start()
    waiter.join(0.05)
    assert waiter.is_alive()
    groups[1].release()
    waiter.join()
    assert place(handles[2]) == vacated
    with pytest.raises(ArgumentError):
        PoolManager(0)
