"""Loading, binding and running, with copies."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import twinfer
from support.handles import NEGATE, ramp, read
from support.networks import MATMUL, answers, blanks, operands, two_by_two, variant
from twinfer import ArgumentError, BindingError, ExecutionError, NetworkBuilder, Padding, StateError


@pytest.fixture
def runtime(backend):
    return backend.create_runtime()


@pytest.fixture
def network_id(runtime):
    return runtime.load_network(two_by_two())


def test_bindings_come_as_mappings_or_pairs_in_any_order(runtime, network_id):
    (a, b), (p, q) = operands(1), blanks()
    runtime.enqueue_workload(network_id, {1: b, 0: a}, [(np.int64(1), q), [0, p]])
    assert_array_equal([p, q], answers(a, b))


def test_arrays_may_be_strided_and_inputs_read_only(runtime, network_id):
    a, b, whole = ramp(2, 2).T, np.broadcast_to(np.float32(3), (2, 2)), ramp(2, 2, 2)
    runtime.enqueue_workload(network_id, {0: a, 1: b}, {0: whole[..., 0], 1: whole[..., 1]})
    assert_array_equal(whole, np.stack(answers(a, b), -1))


def test_bad_bindings_are_refused_before_anything_happens(runtime, network_id):
    memory = runtime.create_working_mem_handle(network_id)
    (a, b), (p, q) = operands(), blanks()
    inputs, outputs = {0: a, 1: b}, {0: p, 1: q}
    bad_inputs = [
        {0: a},
        {0: a, 1: b, 2: b},
        {0: a, 2: b},
        {0: a, -1: b},
        [(0, a), (0, b)],
        {"a": a, "b": b},
        [a, b],
        None,
        {0: a, 1: b.reshape(4)},
        {0: a, 1: b.astype(np.float64)},
        {0: a, 1: b.tolist()},
    ]
    bad_outputs = [
        {0: p},
        {0: p, 5: q},
        [(1, p), (1, q)],
        {0: p, 1: q[:1]},
        {0: p, 1: q.view(np.int32)},
        {0: p, 1: np.broadcast_to(q, (2, 2))},
    ]
    for bindings in [*((x, outputs) for x in bad_inputs), *((inputs, x) for x in bad_outputs)]:
        with pytest.raises(BindingError):
            runtime.execute(memory, *bindings)
    assert not memory.is_allocated()
    assert not np.any([p, q])
    runtime.execute(memory, inputs, outputs)
    assert memory.is_allocated()
    assert_array_equal([p, q], answers(a, b))


def test_an_unread_input_cannot_overwrite_one_that_took_its_bytes(runtime):
    builder = NetworkBuilder()
    builder.input("unread", (2, 2))
    builder.output(builder.input("x", (2, 2)))
    memory = runtime.create_working_mem_handle(runtime.load_network(builder.build()))
    (unread, x), (y,), seen = operands(1), blanks(1), []
    runtime.execute(memory, {1: x, 0: unread}, {0: y})
    assert_array_equal(y, x)
    runtime.execute(
        memory, {0: unread, 1: x}, {0: y}, observer=lambda _, held: seen.append(read(held[0]))
    )
    assert_array_equal(seen, [unread, x])


def test_an_unloaded_network_is_unknown_and_holds_no_memory(runtime, network_id):
    buffers = []

    def note(step, handles):
        buffers.append(weakref.ref(handles[0].get_tensor().gc_buffer()))

    memory = runtime.create_working_mem_handle(network_id)
    runtime.execute(memory, enumerate(operands()), enumerate(blanks()), observer=note)
    runtime.unload_network(network_id)
    for use in (
        lambda: runtime.unload_network(network_id),
        lambda: runtime.create_working_mem_handle(network_id),
        lambda: runtime.enqueue_workload(network_id, {}, {}),
    ):
        with pytest.raises(ArgumentError):
            use()
    with pytest.raises(ArgumentError):
        runtime.execute(memory, enumerate(operands()), enumerate(blanks()))
    assert runtime.load_network(two_by_two()) != network_id
    del memory
    gc.collect()
    assert [buffer() for buffer in buffers] == [None] * 4


def test_a_failed_workload_is_an_execution_error(runtime, network_id):
    memory, outputs = runtime.create_working_mem_handle(network_id), blanks()
    runtime.execute(memory, enumerate(operands()), enumerate(outputs))
    with memory.get_output_handle(1).mapped(), pytest.raises(ExecutionError, match="'q'"):
        runtime.execute(memory, enumerate(operands(1)), enumerate(outputs))
    runtime.execute(memory, enumerate(operands(2)), enumerate(outputs))
    assert_array_equal(outputs, answers(*operands(2)))


def test_the_debug_callback_sees_each_layer_output(backend, runtime, network_id):
    seen = {}
    with pytest.raises(StateError):
        runtime.register_debug_callback(network_id, print)
    debugged = runtime.load_network(twinfer.optimize(two_by_two(), [backend], debug=True))
    memory = runtime.create_working_mem_handle(debugged)

    def record(guid, slot, handle):
        assert memory.get_working_mem_descriptor(guid).outputs[slot] is handle
        seen[guid] = read(handle)

    runtime.register_debug_callback(debugged, record)
    runtime.execute(memory, enumerate(operands(1)), enumerate(blanks()))
    p, q = answers(*operands(1))
    assert_array_equal(list(seen.values()), [p - operands(1)[1], p, -q, q])


def test_the_runtime_shifts_before_any_reader(backend):
    def padding(self, group):
        return dict.fromkeys(group.outputs, Padding(left=1))

    class WritesFromTheLeftEdge(twinfer.Workload):
        def __init__(self, honest):
            super().__init__(honest.group, honest.inputs)
            self.honest = honest

        def bind(self, descriptor, stream):
            launch = self.honest.bind(descriptor, stream)

            def run():
                launch()
                tensor = descriptor.outputs[0].get_tensor()
                with tensor.mapped() as elements:
                    tensor.buffer().view(np.float32).reshape(2, 3)[:, :2] = elements
                tensor.set_needs_shifting(True)

            return run

    def create_workloads(self, groups):
        return list(map(WritesFromTheLeftEdge, type(backend).create_workloads(self, groups)))

    builder, x = NetworkBuilder(), ramp(2, 2)
    y = builder.add(NEGATE, builder.input("x", (2, 2)))
    builder.output(builder.add(MATMUL, y, y))
    shifting = variant(backend, padding=padding, create_workloads=create_workloads)
    (result,) = twinfer.load(builder.build(), shifting).run({"x": x}).values()
    assert_array_equal(result, x @ x)


@pytest.mark.parametrize(
    ("runs", "shared"),
    [(15, False), (15, True), pytest.param(1000, False, marks=pytest.mark.full)],
)
def test_eight_threads_give_the_serial_results(runtime, network_id, runs, shared):
    def work(thread):
        memory = runtime.create_working_mem_handle(network_id)
        for seed in range(thread * runs, (thread + 1) * runs):
            outputs = blanks()
            bindings = enumerate(operands(seed)), enumerate(outputs)
            if shared:
                runtime.enqueue_workload(network_id, *bindings)
            else:
                runtime.execute(memory, *bindings)
            assert_array_equal(outputs, answers(*operands(seed)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_distinct_handles_run_concurrently(runtime, network_id):
    first, second = (runtime.create_working_mem_handle(network_id) for _ in range(2))
    outer, inner = blanks(), blanks()
    with ThreadPoolExecutor(1) as pool:

        def run_the_other(step, handles):
            pool.submit(runtime.execute, second, enumerate(operands(2)), enumerate(inner)).result(
                60
            )

        runtime.execute(first, enumerate(operands(1)), enumerate(outer), observer=run_the_other)
    assert_array_equal([outer, inner], [answers(*operands(1)), answers(*operands(2))])
