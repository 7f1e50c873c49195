"""Copies through pinned memory."""

from queue import SimpleQueue

import numpy as np
import pytest

import twinfer
from twinfer_accel.execution import direct
from twinfer_accel.execution.staging import StagedStream
from twinfer_accel.memory import parts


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


@pytest.mark.parametrize("size", [2**21 - 1, 2**21 + 1, 5 * 2**20 + 7, 2**24 + 4097])
@pytest.mark.parametrize("has_helpers", [True, False])
def test_the_parts_of_a_copy_take_each_byte_once(size, has_helpers, monkeypatch):
    if not has_helpers:
        monkeypatch.setattr(parts, "_errands", SimpleQueue)
    taken = []
    parts.in_parts(size, lambda part: taken.append(range(size)[part]))
    taken.sort(key=lambda part: part.start)
    assert [part.start for part in taken] + [size] == [0] + [part.stop for part in taken]


def test_a_part_that_fails_is_reported_once_all_have_ended():
    taken = []

    def take(part):
        taken.append(part)
        if part.start == 0:
            raise MemoryError

    with pytest.raises(MemoryError):
        parts.in_parts(2**24, take)
    assert len(taken) == len(parts._SHARES)


def test_an_upload_needs_no_direct_way_to_the_driver(monkeypatch):
    monkeypatch.setattr(direct, "_function", lambda name: lambda *arguments: None)
    test_arrays_come_back_whole_and_in_their_own_places(2**20 + 3)
