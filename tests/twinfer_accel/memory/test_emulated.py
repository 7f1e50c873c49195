"""The emulated device keeps a GPU's rules."""

import numpy as np
import pyopencl as cl
import pytest

import twinfer
from support.checking import Sketch
from support.handles import NEGATE, bind_kernel, created, holding, ramp, read, run_kernel, write
from twinfer import (
    DeviceError,
    ExecutionError,
    MemorySource,
    State,
    StateError,
    SubTensorHandle,
    ops,
)
from twinfer_accel.devices.device import PHONE_ALLOCATION
from twinfer_accel.devices.program import Program


@pytest.fixture
def emulated(require_device):
    return twinfer.backend("opencl", require_device("emulated"))


def test_a_new_buffer_holds_poison(emulated):
    handle = created(emulated)
    handle.allocate()
    assert np.isnan(read(handle)).all()


def test_a_view_holds_poison_after_unmap_and_until_wait(emulated):
    handle = holding(emulated, ramp(2, 3))
    kept = handle.map()
    handle.unmap()
    assert np.isnan(kept).all()
    handle.map(False)
    assert np.isnan(kept).all()
    handle.wait()
    assert kept.sum() == 21


def test_unmap_without_wait_keeps_the_contents(emulated):
    handle = holding(emulated, ramp(2, 3))
    handle.map(False)
    handle.unmap()
    assert read(handle).sum() == 21


@pytest.mark.parametrize("next_use", ["map", "kernel"])
def test_a_late_write_is_caught_and_lost(emulated, next_use):
    handle = holding(emulated, ramp(2, 3))
    kept = handle.map()
    handle.unmap()
    kept[0, 0] = 100
    uses = {
        "map": handle.map,
        "kernel": lambda: run_kernel(NEGATE, [handle], holding(emulated, ramp(2, 3))),
    }
    with pytest.raises(StateError, match="after its unmap"):
        uses[next_use]()
    assert handle.state is State.ALLOCATED
    assert read(handle).sum() == 21


def test_a_late_write_is_caught_after_another_slice_was_mapped(emulated):
    buffer, first, second = emulated.create_buffer(128), created(emulated), created(emulated)
    first.import_memory(buffer.slice(0, 64), MemorySource.DEVICE)
    second.import_memory(buffer.slice(64, 64), MemorySource.DEVICE)
    kept = first.map()
    first.unmap()
    write(second, 1)
    kept[...] = 2
    with pytest.raises(StateError, match="after its unmap"):
        first.map()


def test_a_late_write_is_caught_while_another_window_is_mapped(emulated):
    root = holding(emulated, ramp(2, 3))
    left, right = SubTensorHandle(root, (2, 1), (0, 0)), SubTensorHandle(root, (2, 2), (0, 1))
    with right.mapped():
        with left.mapped() as kept:
            pass
        kept[1] = 0
        with pytest.raises(StateError, match="after its unmap"):
            left.map()
    assert read(root).sum() == 21


@pytest.mark.parametrize(("offset", "side"), [(-4, "before"), (24, "after")])
def test_guard_bytes_catch_a_stray_store(emulated, offset, side):
    buffer, queue = emulated.create_buffer(24), emulated.create_stream().queue
    with pytest.raises(ExecutionError, match=side), buffer.device_access(queue, writes=True):
        cl.enqueue_fill_buffer(
            queue.flushed(), buffer.memory, np.float32(1), buffer.origin + offset, 4
        )


def test_the_allocation_limit_is_a_phones(emulated):
    handle = created(emulated, (PHONE_ALLOCATION + 1,), dtype="uint8")
    with pytest.raises(DeviceError, match="largest buffer"):
        handle.allocate()
    assert handle.state is State.CREATED
    assert handle.get_tensor().info().is_resizable


def test_weights_are_held_to_the_allocation_limit(emulated, monkeypatch):
    monkeypatch.setattr(emulated.device, "max_allocation", 4096)
    s = Sketch()
    network = s.done(s.add(ops.Gather(0), s.w(64, 32), s.x(1, dtype="int32")))
    with pytest.raises(DeviceError, match=r"bytes of weights exceed the largest buffer .* 4096"):
        twinfer.load(network, emulated)


def test_the_kernel_for_unaligned_tensors_is_held_to_its_own_limit(emulated, monkeypatch):
    source, target = holding(emulated, ramp(2, 4)), created(emulated, (2, 4))
    target.import_memory(emulated.create_buffer(36).slice(4, 32), MemorySource.DEVICE)
    launch, _, _ = bind_kernel(NEGATE, [source], target)
    with monkeypatch.context() as patches:
        patches.setattr(Program, "largest_group", lambda program, name: 1)
        with pytest.raises(ExecutionError, match=r"work-group of 1, .* multiples of 16 bytes"):
            launch()
    launch()
    np.testing.assert_array_equal(read(target), -ramp(2, 4))


def test_imported_memory_sees_results_only_after_a_map(emulated):
    memory, target = np.zeros(6, np.float32), created(emulated)
    target.import_memory(memory)
    run_kernel(NEGATE, [holding(emulated, ramp(2, 3))], target)
    assert not memory.any()
    read(target)
    assert memory.sum() == -21
