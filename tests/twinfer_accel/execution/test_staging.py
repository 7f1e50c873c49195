"""Copies through pinned memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import twinfer
from twinfer_accel.execution import staging
from twinfer_accel.execution.staging import StagedStream


@pytest.mark.parametrize("count", [0, 5, 2**20 + 3])
def test_arrays_come_back_whole_and_in_their_own_places(count):
    backend = twinfer.backend("opencl", "emulated")
    stream, info = backend.create_stream(), twinfer.TensorInfo((count,), "int32")
    assert isinstance(stream, StagedStream)
    handles = [backend.tensor_handle_factory.create_tensor_handle(info, False) for _ in range(2)]
    for handle in handles:
        handle.allocate()
    for run in range(2):
        numbers = np.arange(2 * count, dtype=np.int32) + run
        given = numbers[:count], numbers[::-2]
        found = np.zeros(2 * count, np.int32)[::2], np.zeros(count, np.int32)
        for handle, array in zip(handles, given):
            stream.upload(handle, array)
        for handle, array in zip(handles, found):
            stream.download(handle, array)
        stream.finish()
        np.testing.assert_array_equal(found, given)


def test_a_copy_is_whole_when_its_helpers_have_shut_down(monkeypatch):
    ended = ThreadPoolExecutor()
    ended.shutdown()
    monkeypatch.setattr(staging, "_copiers", lambda: ended)
    source = np.arange(2**23, dtype=np.int32)
    target = np.zeros_like(source)
    staging._in_parts(source.size, lambda part: np.copyto(target[part], source[part]))
    np.testing.assert_array_equal(target, source)
