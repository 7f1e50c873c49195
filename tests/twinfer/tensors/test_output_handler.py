"""Output handlers, both factories and the collector."""

import pytest

import twinfer
from support.handles import created, ramp, read, write
from twinfer import (
    ArgumentError,
    OutputHandler,
    State,
    StateError,
    TensorInfo,
    WorkloadDataCollector,
)


@pytest.fixture(params=["tensor_handle_factory", "workload_factory"])
def factory(request, backend):
    return getattr(backend, request.param)


def handler_of(*shape):
    handler = OutputHandler()
    handler.set_tensor_info(TensorInfo(shape))
    return handler


def test_the_info_is_a_copy():
    handler, info = OutputHandler(), TensorInfo((2, 3))
    assert not handler.is_tensor_info_set()
    handler.set_tensor_info(info)
    info.shape = (1,)
    assert handler.is_tensor_info_set()
    assert handler.get_tensor_info() == TensorInfo((2, 3))


def test_a_missing_info_or_handle_is_a_state_error(factory):
    handler, collector = OutputHandler(), WorkloadDataCollector()
    for use in (
        handler.get_tensor_info,
        lambda: handler.create_tensor_handles(factory),
        lambda: handler.collect_workload_outputs(collector),
        lambda: handler_of(2, 3).collect_workload_outputs(collector),
    ):
        with pytest.raises(StateError):
            use()
    assert handler.get_data() is None
    assert collector.handles == collector.infos == []


def test_each_creation_installs_a_new_handle(factory):
    handler = handler_of(2, 3)
    handler.create_tensor_handles(factory)
    managed = handler.get_data()
    assert (managed.state, managed.get_shape()) == (State.CREATED, (2, 3))
    managed.manage()
    handler.create_tensor_handles(factory, is_memory_managed=False)
    assert handler.get_data().state is State.CREATED
    with pytest.raises(StateError):
        handler.get_data().manage()


def test_a_managed_handle_draws_on_the_backends_group(backend, factory):
    handle = factory.create_tensor_handle(TensorInfo((2, 3)), is_memory_managed=True)
    handle.manage()
    handle.allocate()
    with backend.memory_group:
        write(handle, ramp(2, 3))
        assert read(handle).sum() == 21


def test_the_collector_keeps_parallel_lists(backend):
    handlers, collector = [handler_of(2, 3), handler_of(4)], WorkloadDataCollector()
    handles = [created(backend, (2, 3)), created(backend, (4,))]
    for handler, handle in zip(handlers, handles):
        handler.set_data(handle)
        handler.collect_workload_outputs(collector)
    assert collector.handles == handles
    assert collector.infos == [TensorInfo((2, 3)), TensorInfo((4,))]


@pytest.mark.parametrize(("shape", "dtype"), [((3, 2), "float32"), ((2, 3), "int32")])
def test_handle_and_info_must_agree(backend, shape, dtype):
    handler, collector, handle = handler_of(2, 3), WorkloadDataCollector(), created(backend)
    handler.set_data(handle)
    with pytest.raises(ArgumentError):
        handler.set_data(created(backend, shape, dtype=dtype))
    assert handler.get_data() is handle
    handler.set_tensor_info(TensorInfo(shape, dtype))
    with pytest.raises(ArgumentError):
        handler.collect_workload_outputs(collector)
    assert collector.handles == collector.infos == []


def test_a_factory_makes_windows_or_declines(backend, factory):
    parent = created(backend)
    assert factory.supports_sub_tensors()
    assert factory.create_sub_tensor_handle(parent, (1, 2), (1, 1)).get_parent() is parent
    with pytest.raises(ArgumentError):
        factory.create_sub_tensor_handle(parent, (1, 3), (1, 1))
    foreign = created(twinfer.backend("reference"))
    assert factory.create_sub_tensor_handle(foreign, (1, 2), (1, 1)) is None
    backend.supports_sub_tensors = False
    assert not factory.supports_sub_tensors()
    assert factory.create_sub_tensor_handle(parent, (1, 2), (1, 1)) is None
