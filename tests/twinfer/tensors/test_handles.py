"""Handles, windows, imports, and kernels over all of them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.handles import (
    NEGATE,
    bind_kernel,
    created,
    holding,
    ramp,
    read,
    read_padded,
    run_kernel,
    write,
)
from twinfer import (
    ArgumentError,
    BindingError,
    MemoryImportError,
    MemorySource,
    State,
    StateError,
    SubTensorHandle,
    ops,
)

PADDING = (1, 2, 1, 1)


def test_getters(backend):
    handle = created(backend, (2, 3), PADDING, "int16")
    assert (handle.get_shape(), handle.get_strides()) == ((2, 3), (12, 2))
    assert (handle.get_data_type(), handle.get_parent()) == (np.int16, None)
    assert handle.get_import_flags() == MemorySource.MALLOC | MemorySource.DEVICE
    assert isinstance(handle.get_tensor(), twinfer.Tensor)


def test_manage_needs_a_group(backend):
    handle = created(backend)
    with pytest.raises(StateError):
        handle.manage()
    assert handle.state is State.CREATED


@pytest.mark.parametrize("source", [MemorySource.MALLOC, 1, "MALLOC"])
def test_imported_memory_is_adopted_and_never_freed(backend, source):
    handle, memory = created(backend), ramp(8)
    assert handle.import_memory(memory, source) is True
    assert_array_equal(read(handle), ramp(2, 3))
    memory[0] = 10
    with handle.mapped() as elements:
        elements += 1
    handle.free()
    assert memory.tolist() == [11, 3, 4, 5, 6, 7, 7, 8]


def test_any_writable_buffer_can_be_imported(backend):
    handle, memory = created(backend, (2,), dtype="uint8"), bytearray(b"ab")
    handle.import_memory(memory)
    write(handle, [99, 100])
    assert memory == b"cd"


@pytest.mark.parametrize(
    ("memory", "source"),
    [
        (ramp(5), MemorySource.MALLOC),
        (ramp(12)[::2], MemorySource.MALLOC),
        (ramp(3, 2).T, MemorySource.MALLOC),
        (ramp(8).view(np.uint8)[1:], MemorySource.MALLOC),
        (bytes(24), MemorySource.MALLOC),
        ([0.0] * 6, MemorySource.MALLOC),
        (np.zeros(6, object), MemorySource.MALLOC),
        (ramp(6), MemorySource.DEVICE),
        (ramp(6), MemorySource.UNDEFINED),
        (ramp(6), MemorySource.MALLOC | MemorySource.DEVICE),
    ],
)
def test_a_refused_import_keeps_the_earlier_one(backend, memory, source):
    handle = created(backend)
    handle.import_memory(ramp(6, start=10))
    with pytest.raises(MemoryImportError):
        handle.import_memory(memory, source)
    assert_array_equal(read(handle), ramp(2, 3, start=10))


def test_a_device_import_is_a_slice_of_the_buffer(backend):
    owner, handle = holding(backend, ramp(10)), created(backend)
    buffer = owner.get_tensor().gc_buffer()
    for memory, source in [
        (buffer.slice(0, 20), MemorySource.DEVICE),
        (buffer.slice(2, 24), MemorySource.DEVICE),
        (buffer, MemorySource.MALLOC),
    ]:
        with pytest.raises(MemoryImportError):
            handle.import_memory(memory, source)
    with pytest.raises(ArgumentError):
        buffer.slice(20, 24)
    handle.import_memory(buffer.slice(12, 24), MemorySource.DEVICE)
    assert_array_equal(read(handle), ramp(2, 3, start=4))
    write(handle, 0)
    handle.free()
    assert read(owner).tolist() == [1, 2, 3, 0, 0, 0, 0, 0, 0, 10]


def test_the_twins_refuse_each_others_memory(device):
    twins = twinfer.backend("reference"), twinfer.backend("opencl", device)
    for ours, theirs in (twins, twins[::-1]):
        with pytest.raises(MemoryImportError):
            created(ours).import_memory(theirs.create_buffer(24), MemorySource.DEVICE)
        with pytest.raises(BindingError):
            run_kernel(NEGATE, [holding(theirs, ramp(2, 3))], holding(ours, ramp(2, 3)))


@pytest.mark.parametrize("axis", range(4))
def test_nested_windows_on_any_axis(backend, axis):
    values = ramp(4, 4, 4, 4)
    root = holding(backend, values, PADDING)
    origin = [int(i == axis) for i in range(4)]
    outer = SubTensorHandle(root, [4 - cut for cut in origin], origin)
    inner = SubTensorHandle(outer, [4 - 3 * cut for cut in origin], origin)
    assert (inner.get_parent(), outer.get_parent()) == (outer, root)
    assert (inner.get_strides(), inner.get_data_type()) == (root.get_strides(), np.float32)
    assert inner.get_import_flags() == 0
    tensor, whole = inner.get_tensor(), root.get_tensor()
    assert tensor.gc_buffer() is whole.gc_buffer()
    offset = tensor.info().offset_first_element - whole.info().offset_first_element
    assert offset == 2 * root.get_strides()[axis]
    assert_array_equal(read(inner), values.take([2], axis), strict=True)
    tensor.clear()
    np.moveaxis(values, axis, 0)[2] = 0
    assert_array_equal(read(root), values)


@pytest.mark.parametrize(
    ("shape", "coords"),
    [((2,), (0,)), ((1, 1), (0,)), ((2, 3), (0, 1)), ((1, 1), (-1, 0)), ((1, -1), (0, 1))],
)
def test_a_window_must_lie_inside_its_parent(backend, shape, coords):
    parent = SubTensorHandle(created(backend, (4, 4), PADDING), (2, 3), (1, 0))
    with pytest.raises(ArgumentError):
        SubTensorHandle(parent, shape, coords)


def test_a_window_follows_its_parents_later_padding_but_not_a_smaller_shape(backend):
    root = created(backend)
    window = SubTensorHandle(root, (1, 2), (1, 1))
    root.get_tensor().info().extend_padding(PADDING)
    root.allocate()
    write(root, ramp(2, 3))
    assert read(window).tolist() == [[5, 6]]
    root.free()
    root.get_tensor().info().shape = (1, 3)
    root.allocate()
    with pytest.raises(ArgumentError):
        window.map()


def test_disjoint_windows_share_one_counted_driver_map(backend):
    root = holding(backend, ramp(2, 4))
    buffer = root.get_tensor().gc_buffer()
    left, right = (SubTensorHandle(root, (2, 2), (0, x)) for x in (0, 2))
    a = left.map()
    right.map(False)
    b = right.wait()
    assert (root.state, buffer.driver_maps()) == (State.ALLOCATED, 1)
    for overlapping in (
        SubTensorHandle(root, (1, 2), (0, 1)),
        SubTensorHandle(left, (1, 1), (0, 0)),
    ):
        with pytest.raises(StateError):
            overlapping.map()
    a[...] = 0
    left.unmap()
    assert buffer.driver_maps() == 1
    b *= 10
    right.unmap()
    assert buffer.driver_maps() == 0
    assert read(root).tolist() == [[0, 0, 30, 40], [0, 0, 70, 80]]


def test_slices_of_one_buffer_can_be_mapped_together(backend):
    whole = holding(backend, ramp(18))
    buffer = whole.get_tensor().gc_buffer()
    handles = [created(backend) for _ in range(3)]
    for handle, offset in zip(handles, (24, 48, 0)):
        handle.import_memory(buffer.slice(offset, 24), MemorySource.DEVICE)
        handle.map()[...] *= -1
    assert buffer.driver_maps() == 1
    for handle in handles:
        handle.unmap()
    assert_array_equal(read(whole), -ramp(18))


def test_threads_can_map_disjoint_windows(backend):
    root = holding(backend, np.zeros((4, 8), np.float32))

    def count(row):
        window = SubTensorHandle(root, (1, 8), (row, 0))
        for _ in range(50):
            with window.mapped() as elements:
                elements += 1

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert (read(root) == 50).all()
    assert root.get_tensor().gc_buffer().driver_maps() == 0


def test_a_kernel_honours_padding(backend):
    source, target = holding(backend, ramp(2, 3), (0, 0, 0, 3)), created(backend, padding=PADDING)
    target.import_memory(np.full(24, 7, np.float32))
    run_kernel(NEGATE, [source], target)
    expected = np.pad(-ramp(2, 3), ((1, 1), (1, 2)), constant_values=7)
    assert_array_equal(read_padded(target), expected)


def test_a_kernel_stays_inside_exactly_sized_memory_at_any_item_offset(backend):
    memory = ramp(40)
    source, target = created(backend, (19,)), created(backend, (19,))
    source.import_memory(ramp(22)[3:])
    target.import_memory(memory[1:20])
    run_kernel(NEGATE, [source], target)
    target.unimport()
    assert_array_equal(memory, [1, *-ramp(19, start=4), *ramp(20, start=21)])


def test_collecting_a_handle_leaves_its_results_in_imported_memory(backend):
    memory, target = ramp(2, 3), created(backend)
    target.import_memory(memory)
    run_kernel(NEGATE, [holding(backend, ramp(2, 3))], target)
    del target
    assert_array_equal(memory, -ramp(2, 3))


def test_a_convolution_reads_zeros_at_the_border_and_not_the_padding(backend):
    source = created(backend, (1, 3, 3, 2), PADDING)
    source.import_memory(np.full(75, np.nan, np.float32))
    write(source, 1)
    root = holding(backend, np.full((1, 3, 3, 5), -1, np.float32))
    conv = ops.Conv(ops.Window((3, 3), pads=((1, 1), (1, 1))), layout=twinfer.DataLayout.NHWC)
    weights = holding(backend, np.ones((3, 2, 3, 3), np.float32))
    run_kernel(conv, [source, weights], SubTensorHandle(root, (1, 3, 3, 3), (0, 0, 0, 1)))
    expected = np.full((1, 3, 3, 5), -1, np.float32)
    expected[0, :, :, 1:4] = 2 * np.outer([2, 3, 2], [2, 3, 2])[..., None]
    assert_array_equal(read(root), expected)


@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("blocking", [True, False])
def test_a_kernel_runs_beside_a_mapped_window_but_not_over_it(backend, imported, blocking):
    root = created(backend, (2, 15))
    root.import_memory(ramp(30)) if imported else root.allocate()
    write(root, ramp(2, 15))
    source, target, beside = (SubTensorHandle(root, (2, 5), (0, x)) for x in (0, 5, 10))
    if (view := beside.map(blocking)) is not None:
        view[0] = 0
    run_kernel(NEGATE, [source], target)
    with pytest.raises(StateError):
        run_kernel(NEGATE, [source], SubTensorHandle(root, (2, 5), (0, 6)))
    (view if blocking else beside.wait())[int(blocking) :] = 0
    beside.unmap()
    assert_array_equal(read(root), np.hstack([x := ramp(2, 15)[:, :5], -x, 0 * x]))


def test_a_bound_kernel_notices_each_change_to_its_handles(backend):
    source, target = holding(backend, ramp(2, 3)), holding(backend, ramp(2, 3))
    launch, descriptor, _ = bind_kernel(NEGATE, [source], target)
    launch()
    launch()
    with source.mapped(), pytest.raises(StateError):
        launch()
    launch()
    target.free()
    with pytest.raises(StateError):
        launch()
    target.allocate()
    other = holding(backend, ramp(2, 3, start=10))
    launch()
    descriptor.inputs[0] = other
    launch()
    assert_array_equal(read(target), -ramp(2, 3, start=10))
    descriptor.inputs[0] = holding(backend, ramp(2, 3), PADDING)
    with pytest.raises(BindingError):
        launch()
