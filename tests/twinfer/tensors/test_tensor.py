"""The members of `Tensor`."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.handles import created, holding, ramp, read, read_padded
from twinfer import ArgumentError, IOFormatInfo, PrintRegion, Region, State, StateError

PADDING = (1, 2, 1, 1)


def mapped(backend, values, padding=(0, 0, 0, 0)):
    tensor = holding(backend, values, padding).get_tensor()
    tensor.map()
    return tensor


def printed(tensor, **style):
    stream = io.StringIO()
    tensor.print(stream, IOFormatInfo(**style) if style else None)
    return stream.getvalue()


def test_a_tensor_without_a_context_is_on_the_reference():
    tensor = twinfer.Tensor()
    assert (tensor.backend.name, tensor.state) == ("reference", State.CREATED)


def test_init_fills_the_live_info_with_a_copy(backend):
    tensor, info = backend.create_tensor(), twinfer.TensorInfo((2, 3))
    live = tensor.info()
    tensor.allocator().init(info)
    tensor.allocator().allocate()
    assert tensor.info() is live
    assert live == info
    assert info.is_resizable


def test_buffer_exists_only_while_mapped(backend):
    tensor = created(backend, padding=PADDING).get_tensor()
    assert tensor.buffer() is None
    with pytest.raises(StateError):
        tensor.gc_buffer()
    tensor.allocator().allocate()
    assert backend.owns(tensor.gc_buffer())
    assert tensor.map(False) is None
    assert tensor.buffer() is None
    elements = tensor.wait()
    assert elements.strides == tensor.info().strides
    assert (tensor.buffer().dtype, tensor.buffer().size) == (np.uint8, 96)
    tensor.unmap()
    assert tensor.buffer() is None
    tensor.allocator().free()
    with pytest.raises(StateError):
        tensor.gc_buffer()


@pytest.mark.parametrize("shape", [(), (3,), (2, 0), (0, 2, 3), (2, 1, 2, 3)])
@pytest.mark.parametrize("padding", [(0, 0, 0, 0), PADDING])
def test_any_rank_and_empty_tensors_hold_their_values(backend, shape, padding):
    assert_array_equal(read(holding(backend, ramp(*shape), padding)), ramp(*shape), strict=True)


def test_clear_zeroes_the_padding_too(backend):
    handle = created(backend, padding=PADDING)
    handle.import_memory(ramp(4, 6))
    handle.get_tensor().clear()
    assert handle.state is State.IMPORTED
    assert not read_padded(handle).any()


def test_ptr_to_element_reaches_the_padding_and_no_further(backend):
    tensor = mapped(backend, ramp(2, 2, 3), PADDING)
    assert tensor.ptr_to_element((1, 0, 2)) == 9
    tensor.ptr_to_element((0, -1, -1))[...] = 20
    tensor.ptr_to_element([1, 2, 4])[...] = 30
    assert tensor.buffer().view(np.float32)[[0, -1]].tolist() == [20, 30]
    for coords in [(0, -2, 0), (0, 3, 0), (0, 0, 5), (0, 0, -2), (2, 0, 0), (-1, 0, 0), (0, 0), 0]:
        with pytest.raises(ArgumentError):
            tensor.ptr_to_element(coords)


def test_copy_from_copies_elements_and_the_valid_region(backend):
    source = mapped(twinfer.backend("reference"), ramp(2, 3), (0, 1, 0, 3))
    source.buffer().view(np.float32)[0] = 99
    source.info().valid_region = Region((1, 0), (1, 2))
    target = mapped(backend, -ramp(2, 3), PADDING)
    target.copy_from(source)
    target.copy_from(target)
    assert_array_equal(
        target.buffer().view(np.float32).reshape(4, 6), np.pad(ramp(2, 3), ((1, 1), (1, 2)))
    )
    assert target.info().valid_region == Region((1, 0), (1, 2))


def test_a_smaller_source_fills_the_leading_corner(backend):
    target = mapped(backend, np.zeros((2, 3), np.float32))
    target.copy_from(mapped(backend, ramp(2, 1)))
    target.copy_from(mapped(backend, ramp(2, start=7)))
    assert target.wait().tolist() == [[7, 8, 0], [2, 0, 0]]
    assert target.info().valid_region == Region((0, 0), (1, 2))


@pytest.mark.parametrize("values", [ramp(1, 2, 3), ramp(3, 3), ramp(4), np.ones((2, 3), np.int32)])
def test_copy_from_refuses_what_does_not_fit(backend, values):
    target = mapped(backend, -ramp(2, 3))
    with pytest.raises(ArgumentError):
        target.copy_from(mapped(backend, values))
    assert_array_equal(target.wait(), -ramp(2, 3))


@pytest.mark.parametrize("pending", [False, True])
def test_host_access_needs_a_complete_map(backend, pending):
    tensor, other = holding(backend, ramp(2, 3)).get_tensor(), mapped(backend, ramp(2, 3))
    if pending:
        tensor.map(False)
    for access in (
        lambda: tensor.ptr_to_element((0, 0)),
        lambda: tensor.copy_from(other),
        lambda: other.copy_from(tensor),
        lambda: printed(tensor),
    ):
        with pytest.raises(StateError):
            access()


def test_print_regions(backend):
    tensor = mapped(backend, ramp(2, 2, 3), (0, 0, 1, 1))
    tensor.info().valid_region = Region((1, 0, 1), (1, 2, 2))
    assert printed(tensor) == " 8  9\n11 12\n\n"
    assert printed(tensor, region=PrintRegion.UNPADDED, align_columns=False) == (
        "1 2 3\n4 5 6\n\n7 8 9\n10 11 12\n\n"
    )
    style = {"element_delimiter": ",", "row_delimiter": ";", "align_columns": False}
    assert printed(tensor, region="full", **style) == (
        "0,1,2,3;0,4,5,6;0,0,0,0;;0,7,8,9;0,10,11,12;0,0,0,0;;"
    )


def test_print_precision_and_types(backend):
    assert printed(mapped(backend, np.float32([np.pi, 100])), precision=3) == "3.14  100\n\n"
    assert printed(mapped(backend, np.int8([-128, 65]))) == "-128   65\n\n"
    assert printed(mapped(backend, np.array(True))) == "1\n\n"
    for style in ({"region": "border"}, {"precision": -1}):
        with pytest.raises(ArgumentError):
            IOFormatInfo(**style)


def test_marking_as_unused_frees_nothing(backend):
    tensor = holding(backend, ramp(2, 3)).get_tensor()
    assert tensor.is_used()
    tensor.mark_as_unused()
    assert not tensor.is_used()
    assert_array_equal(read(tensor), ramp(2, 3))


@pytest.mark.parametrize("stays_mapped", [False, True])
def test_shift_moves_rows_right_and_zeroes_the_gap(backend, stays_mapped):
    handle = created(backend, (2, 1, 3), padding=(1, 1, 0, 2))
    handle.import_memory(ramp(2, 2, 6))
    tensor = handle.get_tensor()
    assert not tensor.needs_shifting()
    tensor.set_needs_shifting(True)
    assert tensor.needs_shifting()
    if stays_mapped:
        tensor.map()
    tensor.shift()
    tensor.shift()
    assert not tensor.needs_shifting()
    if stays_mapped:
        tensor.unmap()
    expected = ramp(2, 2, 6)
    expected[:, 1] = [[0, 0, 7, 8, 9, 12], [0, 0, 19, 20, 21, 24]]
    assert_array_equal(read_padded(handle), expected)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_is_a_type_error(backend, duplicate):
    handle = holding(backend, ramp(2, 3))
    for original in (
        handle,
        handle.get_tensor(),
        twinfer.SubTensorHandle(handle, (1, 1), (0, 0)),
        twinfer.WorkingMemHandle(0),
        twinfer.MemoryGroup(),
        twinfer.KernelComponentGraph(twinfer.WorkloadContext(backend)),
    ):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(original)


@pytest.mark.parametrize("left_mapped", [False, True])
def test_collection_frees_storage_once_no_window_needs_it(backend, left_mapped):
    handle = holding(backend, ramp(2, 3))
    window = twinfer.SubTensorHandle(handle, (1, 3), (1, 0))
    buffer = weakref.ref(handle.get_tensor().gc_buffer())
    del handle
    assert read(window).tolist() == [[4, 5, 6]]
    if left_mapped:
        window.map()
    del window
    assert buffer() is None


def test_collecting_a_mapped_handle_closes_its_map(backend):
    buffer, handle = backend.create_buffer(24), created(backend)
    handle.import_memory(buffer, twinfer.MemorySource.DEVICE)
    handle.map()
    del handle
    gc.collect(0)
    assert buffer.driver_maps() == 0


KEPT_VIEWS = """
import gc, sys, twinfer

def allocated(backend):
    info = twinfer.TensorInfo((1024, 1024))
    handle = backend.tensor_handle_factory.create_tensor_handle(info, False)
    handle.allocate()
    return handle

backends = [twinfer.backend("reference"), *(twinfer.backend("opencl", d) for d in sys.argv[1:])]
left_mapped = []
for backend in backends:
    handle, dropped = allocated(backend), allocated(backend)
    views = [handle.map(), handle.get_tensor().buffer(), dropped.map()]
    handle.unmap()
    views[0][...] = 1
    handle.free()
    del handle, dropped
    gc.collect()
    for view in views:
        view[...] = 2
        assert view.min() == 2
    left_mapped.append(allocated(backend))
    left_mapped[-1].map(False)
"""


def test_a_kept_view_never_crashes_the_interpreter(device):
    result = subprocess.run(
        [sys.executable, "-c", KEPT_VIEWS, device], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr
