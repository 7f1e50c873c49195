"""Working-memory handles, built by hand and by the runtime."""

import weakref

import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.handles import created, holding, ramp
from support.networks import answers, blanks, operands, two_by_two
from twinfer import (
    ArgumentError,
    BinAllocator,
    BindingError,
    InputMemDescriptorCoords,
    MemoryImportError,
    OutputMemDescriptorCoords,
    State,
    StateError,
    TensorMemory,
    WorkingMemDescriptor,
    WorkingMemHandle,
)


class Chain:
    """Input 3 is x. Output 3 is y = f(x); outputs 8 and 9 are z = g(y, x)."""

    def __init__(self, backend, last=None):
        self.x, self.y, self.z = self.handles = [created(backend) for _ in range(3)]
        self.f = WorkingMemDescriptor([self.x], [self.y])
        self.g = WorkingMemDescriptor([self.y, self.x], [self.z])
        self.memory = WorkingMemHandle(
            7,
            [InputMemDescriptorCoords(3, [(0, 0), (1, 1)])],
            [
                OutputMemDescriptorCoords([3], (0, 0), [(1, 0)]),
                OutputMemDescriptorCoords([8, 9], (1, 0), []),
            ],
            [self.f, self.g],
            {20: self.f, 10: self.g},
            BinAllocator([(backend, 128), (backend, 64)]),
            [TensorMemory(0, 0, 24), TensorMemory(0, 64, 24), last or TensorMemory(1, 0, 24)],
            self.handles,
            [],
        )

    def states(self):
        return {handle.state for handle in self.handles}


@pytest.fixture
def chain(backend):
    return Chain(backend)


def test_given_only_an_id_it_is_empty():
    memory = WorkingMemHandle(4)
    assert (memory.get_network_id(), memory.is_allocated()) == (4, False)
    assert memory.get_binding_id_vector() == []
    memory.validate_binding_ids()
    memory.mem_sync_outputs()
    memory.allocate()
    assert memory.is_allocated()


def test_allocate_and_free_are_idempotent_and_alternate(chain):
    memory = chain.memory
    memory.free()
    assert chain.states() == {State.CREATED}
    for _ in range(2):
        with memory:
            memory.allocate()
            first = weakref.ref(chain.x.get_tensor().gc_buffer())
            memory.allocate()
            assert (memory.is_allocated(), chain.states()) == (True, {State.IMPORTED})
            held = (handle.get_tensor().storage.memory for handle in chain.handles)
            assert [(m.buffer is first(), m.offset) for m in held] == [
                (True, 0),
                (True, 64),
                (False, 0),
            ]
        memory.free()
        assert (memory.is_allocated(), chain.states(), first()) == (False, {State.FREED}, None)


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (TensorMemory(1, 0, 20), MemoryImportError),
        (TensorMemory(1, 48, 24), ArgumentError),
        (TensorMemory(2, 0, 24), ArgumentError),
    ],
)
def test_a_refused_allocate_changes_nothing(backend, last, error):
    chain = Chain(backend, last)
    with pytest.raises(error):
        chain.memory.allocate()
    assert (chain.memory.is_allocated(), chain.states()) == (False, {State.CREATED})


def test_a_refused_free_changes_nothing(chain):
    chain.memory.allocate()
    with chain.z.mapped(), pytest.raises(StateError):
        chain.memory.free()
    assert (chain.memory.is_allocated(), chain.states()) == (True, {State.IMPORTED})


def test_descriptors_by_guid_and_by_position(chain):
    memory = chain.memory
    assert (
        memory.get_working_mem_descriptor(10) is memory.get_working_mem_descriptor_at(1) is chain.g
    )
    for bad in (-1, 2):
        for get in (memory.get_working_mem_descriptor, memory.get_working_mem_descriptor_at):
            with pytest.raises(ArgumentError):
                get(bad)


def test_connections_are_assignable_and_leave_the_bindings_own_handle(backend, chain):
    memory, x, y = chain.memory, created(backend), created(backend)
    for connection in memory.get_input_connections(3):
        connection.handle = x
    for connection in memory.get_output_connection(3):
        connection.handle = y
    assert (chain.f.inputs, chain.f.outputs, chain.g.inputs) == ([x], [y], [y, x])
    assert (memory.get_input_handle(3), memory.get_output_handle(3)) == (chain.x, chain.y)
    assert memory.get_output_handle(8) is memory.get_output_handle(9) is chain.z
    for get, unknown in [
        (memory.get_input_handle, 8),
        (memory.get_input_connections, 8),
        (memory.get_output_handle, 0),
        (memory.get_output_connection, 0),
    ]:
        with pytest.raises(BindingError):
            get(unknown)


def test_sync_maps_the_current_handle_of_each_singly_bound_output(backend, chain):
    current = holding(backend, ramp(2, 3))
    current.get_tensor().label = "current"
    chain.memory.get_output_connection(3)[0].handle = current
    backend.log = []
    chain.memory.mem_sync_outputs()
    assert [(c.name, c.label) for c in backend.log] == [("map", "current"), ("unmap", "current")]


def test_binding_ids_are_a_live_list_whose_parts_are_checked_separately(chain):
    ids = chain.memory.get_binding_id_vector()
    ids[:] = [3, 9, 3, 8]
    chain.memory.validate_binding_ids()
    for bad in ([8, 3, 3, 9], [3, 3, 8, 8], [3, 3, 8, 0], [3, 3, 8]):
        ids[:] = bad
        with pytest.raises(BindingError):
            chain.memory.validate_binding_ids()


@pytest.mark.parametrize(
    "strategy",
    [
        None,
        twinfer.ConstantMemoryStrategy(),
        twinfer.SingleAxisPriorityList(),
        twinfer.GreedyOffsetStrategy(),
    ],
)
def test_the_runtime_only_places_and_imports(backend, strategy):
    runtime = backend.create_runtime()
    network_id = runtime.load_network(two_by_two(), strategy=strategy)
    memory, plan = runtime.create_working_mem_handle(network_id), runtime.get_plan(network_id)
    assert memory.get_network_id() == network_id
    for index, step in enumerate(plan.steps[2:]):
        descriptor = memory.get_working_mem_descriptor_at(index)
        assert memory.get_working_mem_descriptor(step.guid) is descriptor
        assert [handle.state for handle in descriptor.outputs] == [State.CREATED] * len(
            step.outputs
        )
    for seed in range(2):
        with memory:
            outputs = blanks()
            runtime.execute(memory, enumerate(operands(seed)), enumerate(outputs))
            assert_array_equal(outputs, answers(*operands(seed)))
            assert memory.get_output_handle(0).state is State.IMPORTED
            assert len(memory.buffers) == len(plan.bins)


def test_constants_are_shared(backend):
    builder = twinfer.NetworkBuilder()
    builder.output(builder.constant(ramp(2)))
    runtime = backend.create_runtime()
    network_id = runtime.load_network(builder.build())
    first, second = (runtime.create_working_mem_handle(network_id) for _ in range(2))
    assert first.get_output_handle(0) is second.get_output_handle(0)
    assert first.get_output_handle(0).map().tolist() == [1, 2]
