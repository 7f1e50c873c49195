"""Running on the caller's memory."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.handles import NEGATE, holding, ramp, read
from support.networks import WEIGHTS, answers, blanks, operands, two_by_two, variant
from twinfer import (
    BindingError,
    MemoryImportError,
    MemorySource,
    NetworkBuilder,
    State,
    StateError,
)

MALLOC, DEVICE = MemorySource.MALLOC, MemorySource.DEVICE


@pytest.fixture
def runtime(backend):
    return backend.create_runtime()


@pytest.fixture
def network_id(runtime):
    return runtime.load_network(two_by_two(), MALLOC, MALLOC)


@pytest.fixture
def memory(runtime, network_id):
    return runtime.create_working_mem_handle(network_id)


def require_at_rest(memory):
    """Nothing is imported or swapped in."""
    for i in range(2):
        for handle, connections in (
            (memory.get_input_handle(i), memory.get_input_connections(i)),
            (memory.get_output_handle(i), memory.get_output_connection(i)),
        ):
            assert handle.state is State.CREATED
            assert all(connection.handle is handle for connection in connections)


@pytest.mark.parametrize("sources", [(MALLOC, MALLOC), (MALLOC, None), (None, "malloc")])
def test_either_side_can_be_imported(runtime, sources):
    network_id = runtime.load_network(two_by_two(), *sources)
    planned = runtime.get_plan(network_id).placements
    assert ("a" in planned, "q" in planned) == (not sources[0], not sources[1])
    for seed in range(2):
        inputs, outputs = operands(seed), blanks()
        runtime.enqueue_workload(network_id, enumerate(inputs), enumerate(outputs))
        assert_array_equal(outputs, answers(*inputs))
        assert_array_equal(inputs, operands(seed))


def test_a_failed_import_raises_and_never_copies(runtime, memory):
    (a, b), (p, q) = operands(), blanks()
    for bindings in [({0: a, 1: b.T}, {0: p, 1: q}), ({0: a, 1: b}, {0: p, 1: q.T})]:
        with pytest.raises(MemoryImportError):
            runtime.execute(memory, *bindings)
        require_at_rest(memory)
    assert not np.any([p, q])


def test_a_source_must_be_one_that_the_backend_imports(backend, runtime):
    for source in (MALLOC | DEVICE, "heap"):
        with pytest.raises(MemoryImportError):
            runtime.load_network(two_by_two(), source)
    with pytest.raises(MemoryImportError):
        variant(backend, import_flags=DEVICE).create_runtime().load_network(two_by_two(), MALLOC)


def test_an_imported_output_shares_memory_with_no_other_binding(runtime, network_id, memory):
    (a, b), (p, _) = operands(), blanks()
    ready = runtime.import_inputs(network_id, {0: a})
    for arguments in [
        ({0: a, 1: b}, {0: p, 1: p}),
        ({0: a, 1: b}, {0: p, 1: a}),
        ({1: b}, {0: p, 1: a}, ready),
    ]:
        with pytest.raises(BindingError, match="shares memory"):
            runtime.execute(memory, *arguments)


def test_pre_imported_memory_is_read_and_written_on_each_run(runtime, network_id, memory):
    (a, b), (p, q) = blanks(), blanks()
    ready_inputs = runtime.import_inputs(network_id, {1: b})
    ready_outputs = runtime.import_outputs(network_id, [(0, p)])
    for seed in range(3):
        a[...], b[...] = operands(seed)
        runtime.execute(memory, {0: a}, {1: q}, ready_inputs, ready_outputs)
        assert_array_equal([p, q], answers(a, b))
        assert sorted(memory.get_binding_id_vector()) == [0, 0, 1, 1]
        require_at_rest(memory)


def test_pre_importing_needs_a_source_and_a_fitting_array(runtime, network_id):
    copying, (a, _) = runtime.load_network(two_by_two()), operands()
    for pre_import in (runtime.import_inputs, runtime.import_outputs):
        for target, bindings, error in [
            (copying, {0: a}, MemoryImportError),
            (network_id, {0: a.T}, MemoryImportError),
            (network_id, {0: a, 2: a}, BindingError),
            (network_id, {0: a[0]}, BindingError),
        ]:
            with pytest.raises(error):
                pre_import(target, bindings)
        assert pre_import(network_id, {0: a}) == [0]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_ids_are_never_reused_and_cleared_ones_are_unknown(runtime, network_id, memory, side):
    pre_import = getattr(runtime, f"import_{side}")
    clear = getattr(runtime, f"clear_imported_{side}")

    def execute(ids):
        bindings = {"inputs": enumerate(operands()), "outputs": enumerate(blanks()), side: ()}
        runtime.execute(memory, **bindings, **{f"pre_imported_{side}": ids})

    ids = pre_import(network_id, enumerate(blanks()))
    for bad in ([ids[0], 99], [ids[0], ids[0]]):
        with pytest.raises(BindingError):
            clear(network_id, bad)
        with pytest.raises(BindingError):
            execute(bad)
    execute(ids)
    clear(network_id, ids)
    with pytest.raises(BindingError):
        clear(network_id, ids)
    with pytest.raises(BindingError):
        execute(ids)
    assert not set(ids) & set(pre_import(network_id, enumerate(blanks())))


def test_clearing_mid_run_is_refused_and_a_failed_run_undoes_its_swaps(runtime, network_id, memory):
    ids = runtime.import_inputs(network_id, enumerate(operands()))
    own = memory.get_input_handle(0)

    def clear(step, handles):
        assert memory.get_input_handle(0) is own
        assert memory.get_input_connections(0)[0].handle is not own
        runtime.clear_imported_inputs(network_id, ids)

    with pytest.raises(StateError):
        runtime.execute(memory, (), enumerate(blanks()), ids, observer=clear)
    require_at_rest(memory)
    runtime.clear_imported_inputs(network_id, ids)


@pytest.mark.parametrize("passes_through", [False, True])
def test_threads_share_pre_imported_inputs(runtime, passes_through):
    network, expected = two_by_two(), answers(*operands(1))
    if passes_through:
        network = replace(network, outputs={**network.outputs, "a": "a"})
        expected = (*expected, operands(1)[0])
    network_id = runtime.load_network(network, MALLOC, MALLOC)
    ids = runtime.import_inputs(network_id, enumerate(operands(1)))

    def work(_):
        memory, outputs = runtime.create_working_mem_handle(network_id), blanks(len(expected))
        for _ in range(10):
            runtime.execute(memory, (), enumerate(outputs), ids)
            assert_array_equal(outputs, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("mode", ["copied", "imported", "pre-imported"])
def test_outputs_that_are_bound_twice_or_not_computed(runtime, mode):
    builder, x = NetworkBuilder(), ramp(2, 2)
    y = builder.add(NEGATE, builder.input("x", (2, 2)))
    for name, tensor in enumerate((y, y, "x", builder.constant(WEIGHTS))):
        builder.output(tensor, str(name))
    source = None if mode == "copied" else MALLOC
    network_id, outputs = runtime.load_network(builder.build(), source, source), blanks(4)
    if mode == "pre-imported":
        ready_inputs = runtime.import_inputs(network_id, {0: x})
        ready_outputs = runtime.import_outputs(network_id, enumerate(outputs))
        runtime.enqueue_workload(network_id, (), (), ready_inputs, ready_outputs)
    else:
        runtime.enqueue_workload(network_id, {0: x}, enumerate(outputs))
    assert_array_equal(outputs, [-x, -x, x, WEIGHTS])


def test_device_sources_take_slices_of_a_buffer(backend, runtime):
    network_id = runtime.load_network(two_by_two(), DEVICE, DEVICE)
    whole = holding(backend, np.float32([*operands(1), *blanks()]))
    a, b, p, q = (whole.get_tensor().gc_buffer().slice(16 * i, 16) for i in range(4))
    with pytest.raises(MemoryImportError):
        runtime.enqueue_workload(network_id, enumerate(operands()), {0: p, 1: q})
    with pytest.raises(BindingError, match="shares memory"):
        runtime.enqueue_workload(network_id, {0: a, 1: b}, {0: p, 1: a})
    ready = runtime.import_outputs(network_id, {1: q})
    runtime.enqueue_workload(network_id, {0: a, 1: b}, {0: p}, (), ready)
    assert_array_equal(read(whole), [*operands(1), *answers(*operands(1))])
