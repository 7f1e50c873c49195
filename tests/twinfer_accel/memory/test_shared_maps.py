"""Threads use disjoint regions of one buffer, and no write is lost."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import twinfer
from support.handles import NEGATE, bind_kernel, created, holding, ramp, read, write
from twinfer import MemorySource, SubTensorHandle

SHAPE = (4, 6)


def slices(backend):
    """Neighbours in one buffer."""
    buffer, handles = backend.create_buffer(3 * 96), [created(backend, SHAPE) for _ in range(3)]
    for position, handle in enumerate(handles):
        handle.import_memory(buffer.slice(96 * position, 96), MemorySource.DEVICE)
    return handles


def columns(backend):
    """Windows whose rows interleave."""
    return windows_on(holding(backend, np.zeros((4, 18), np.float32)))


def columns_of_caller_memory(backend):
    root = created(backend, (4, 18))
    root.import_memory(np.zeros((4, 18), np.float32))
    return windows_on(root)


def windows_on(root):
    return [SubTensorHandle(root, SHAPE, (0, start)) for start in (0, 6, 12)]


@pytest.fixture(params=[slices, columns, columns_of_caller_memory])
def regions(request, device):
    handles = request.param(twinfer.backend("opencl", device))
    for handle in handles:
        write(handle, 0)
    return handles


def test_a_write_while_the_drivers_map_is_closed_survives(regions, monkeypatch):
    """Each write comes where another thread's would be lost: just before the driver maps again."""
    mine, source, target = regions
    write(source, ramp(*SHAPE))
    launch, _, stream = bind_kernel(NEGATE, [source], target)
    map_buffer, written = cl.enqueue_map_buffer, np.zeros(SHAPE, np.float32)

    def write_and_map(*arguments, **keywords):
        view[1] += 1
        written[1] += 1
        return map_buffer(*arguments, **keywords)

    with mine.mapped() as view, monkeypatch.context() as patches:
        view[0] = written[0] = 7
        patches.setattr(cl, "enqueue_map_buffer", write_and_map)
        launch()
        stream.finish()
        np.testing.assert_array_equal(read(target), -ramp(*SHAPE))
        write(source, 5)
        launch()
        view[2] = written[2] = 9
        assert mine.get_tensor().gc_buffer().driver_maps() in (1, None)
    assert written[1].all()
    np.testing.assert_array_equal(read(mine), written)
    assert (read(target) == -5).all()
    assert mine.get_tensor().gc_buffer().driver_maps() in (0, None)


def test_threads_lose_neither_writes_nor_results(regions):
    mine, source, target = regions
    launch, _, stream = bind_kernel(NEGATE, [source], target)
    is_done = threading.Event()

    def run_kernels():
        try:
            for number in range(20):
                write(source, number)
                launch(), launch(), launch()
                assert (read(target) == -number).all()
        finally:
            stream.finish()
            is_done.set()

    count = 0
    with ThreadPoolExecutor(1) as pool:
        kernels = pool.submit(run_kernels)
        while not is_done.wait(0.0005):
            with mine.mapped() as view:
                for _ in range(50):
                    view += 1
            count += 50
        kernels.result()
    assert (read(mine) == count).all()


def test_two_tensors_in_the_same_bytes_see_each_others_writes(backend):
    first, second = holding(backend, ramp(2, 3)), created(backend)
    second.import_memory(first.get_tensor().kernel_access(), MemorySource.DEVICE)
    with first.mapped() as view:
        view[0] = 8
        assert read(second).tolist() == [[8, 8, 8], [4, 5, 6]]
        view[1] += 1
    assert read(second).tolist() == [[8, 8, 8], [5, 6, 7]]
