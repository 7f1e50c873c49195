"""Tensor infos: strides, padding, valid regions and locking."""

import copy

import numpy as np
import pytest

from support.handles import created
from twinfer import ArgumentError, DataLayout, Quantization, Region, StateError, TensorInfo


@pytest.mark.parametrize(
    ("shape", "dtype", "padding", "strides", "total", "first"),
    [
        ((2, 3), "float32", (0, 0, 0, 0), (12, 4), 24, 0),
        ((5, 2, 3, 4), np.int16, (1, 2, 3, 4), (280, 140, 20, 2), 1400, 28),
        ((3,), "u1", (1, 0, 1, 2), (1,), 15, 7),
        ((), float, (0, 0, 0, 0), (), 8, 0),
        ((2, 0), bool, (0, 0, 0, 0), (0, 1), 0, 0),
    ],
)
def test_strides_size_and_offset_follow(shape, dtype, padding, strides, total, first):
    info = TensorInfo(shape, dtype, padding=padding)
    assert (info.strides, info.total_size, info.offset_first_element) == (strides, total, first)


def test_members_and_defaults():
    quantization = Quantization((0.5,), (3,))
    info = TensorInfo([2, np.int64(3)], "int8", "nchw", quantization)
    assert (info.shape, info.data_type, info.data_layout) == ((2, 3), np.int8, DataLayout.NCHW)
    assert (info.quantization, info.padding, info.is_resizable) == (quantization, (0,) * 4, True)
    assert info.valid_region == Region((0, 0), (2, 3))


def test_extend_padding_keeps_the_larger_side():
    info = TensorInfo((2, 3), padding=(1, 0, 2, 0))
    assert info.extend_padding((0, 3, 1, 0)) is True
    assert info.extend_padding([1, 1, 1, 0]) is False
    assert info.padding == (1, 3, 2, 0)


def test_the_valid_region_stays_inside_and_follows_a_new_shape():
    info = TensorInfo((2, 3), valid_region=((0, 1), (2, 2)))
    for region in (Region((0, 2), (2, 2)), Region((0,), (2,)), "all"):
        with pytest.raises(ArgumentError):
            info.valid_region = region
    assert info.valid_region == Region((0, 1), (2, 2))
    info.shape = (4,)
    assert info.valid_region == Region((0,), (4,))


@pytest.mark.parametrize(
    "arguments",
    [
        {"shape": (2, -1)},
        {"shape": (2.5,)},
        {"data_type": "float33"},
        {"data_type": object},
        {"data_layout": "CHWN"},
        {"padding": (1, 1)},
        {"padding": (0, 0, 0, -1)},
    ],
)
def test_bad_values_are_refused(arguments):
    with pytest.raises(ArgumentError):
        TensorInfo(**arguments)


@pytest.mark.parametrize("imported", [False, True])
def test_storage_locks_the_info_until_it_goes(backend, imported):
    handle = created(backend)
    tensor = handle.get_tensor()
    info = tensor.info()
    handle.import_memory(np.zeros(6, np.float32)) if imported else handle.allocate()
    assert not info.is_resizable
    for change in (
        lambda: info.extend_padding((1, 0, 0, 0)),
        lambda: setattr(info, "shape", (3, 2)),
        lambda: setattr(info, "data_type", "int32"),
        lambda: tensor.allocator().init(TensorInfo((1,))),
    ):
        with pytest.raises(StateError):
            change()
    assert info == TensorInfo((2, 3))
    for clone in (info.copy(), copy.copy(info), copy.deepcopy(info)):
        assert clone == info
        assert clone.is_resizable
    handle.unimport() if imported else handle.free()
    assert info.extend_padding((1, 0, 0, 0))
    handle.allocate()
    assert tensor.gc_buffer().size == 36
