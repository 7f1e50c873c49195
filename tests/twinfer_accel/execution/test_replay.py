"""A repeated run gives what the separate launches give, and notices every change since."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops
from twinfer_accel.execution import workload
from twinfer_accel.execution.cpu.queue import thread_pool_of
from twinfer_accel.execution.grid import GridLauncher

SHAPE = (128, 256)
RANDOM = np.random.default_rng(0)


def noise():
    return RANDOM.integers(-9, 10, SHAPE).astype("float32")


def network():
    """Windows on the input and on an output, and an output that is read again."""
    s = Sketch()
    top, bottom = s.add_many(ops.Split(0, (64, 64)), s.input("x", SHAPE))
    s.output(joined := s.add(ops.Concat(0), s.f("neg", bottom), s.f("abs", top)), "y")
    s.output(s.f("add", joined, "x"), "z")
    return s.build()


def expected(x):
    y = np.concatenate([-x[64:], abs(x[:64])])
    return {"y": y, "z": y + x}


@pytest.fixture
def launches(monkeypatch):
    """Counts the steps that are launched one by one."""
    seen, call = [], workload.Launch.__call__
    monkeypatch.setattr(workload.Launch, "__call__", lambda x: (seen.append(1), call(x))[1])
    return seen


@pytest.fixture
def warm(device, launches):
    runtime = twinfer.backend("opencl", device).create_runtime()
    memory = runtime.create_working_mem_handle(runtime.load_network(network()))

    def run(x, y=None):
        wanted, y, z = expected(x), noise() if y is None else y, noise()
        runtime.execute(memory, {0: x}, {0: y, 1: z})
        np.testing.assert_equal({"y": y, "z": z}, wanted)

    run(noise()), run(noise())
    launches.clear()
    return memory, run


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def test_any_arrays_are_replayed(warm, launches):
    _, run = warm
    read_only = np.frombuffer(noise().tobytes(), "float32").reshape(SHAPE)
    for x in noise(), np.asfortranarray(noise()), read_only, misaligned(noise()), noise()[::-1]:
        run(x)
        run(x, np.asfortranarray(noise()))
    run(both := noise(), both)
    assert not launches


def test_a_cpu_works_in_the_callers_arrays(require_device):
    model = twinfer.load(network(), device=require_device("cpu")).compiled
    memory, x = model.create_working_mem_handle(), noise()
    for _ in range(2):
        model.run_in(memory, {"x": x})
    for handle in memory.get_input_handle(0), memory.get_output_handle(1):
        handle.get_tensor().clear()
    np.testing.assert_equal(model.run_in(memory, {"x": x}), expected(x))
    with memory.get_output_handle(1).mapped() as untouched:
        assert not untouched.any()


def test_a_map_is_noticed(warm, launches):
    memory, run = warm
    with memory.get_output_handle(0).mapped(), pytest.raises(twinfer.TwinferError, match="mapped"):
        run(noise())
    for _ in range(3):
        run(noise())


@pytest.mark.parametrize("device", ["emulated"])
def test_a_replay_keeps_the_guards_and_catches_late_writes(warm, launches):
    memory, run = warm
    with memory.get_output_handle(0).mapped() as kept:
        pass
    kept[0, 0] = 1
    with pytest.raises(twinfer.StateError, match="after its unmap"):
        run(noise())
    (arena,) = memory.buffers
    cl.enqueue_fill_buffer(arena.device.queue, arena.memory, np.float32(1), 0, 4).wait()
    with pytest.raises(twinfer.ExecutionError, match="wrote before its buffer"):
        run(noise())
    run(noise())
    assert not launches


def test_no_thread_can_map_between_the_kernels_of_a_replay(gpu_device, launches, monkeypatch):
    """A GPU's unmap would put old bytes over the results of the later ones."""
    enqueue, could_map = GridLauncher.enqueue, []

    def try_the_lock():
        lock = resident.outputs["z"].get_tensor().gc_buffer().lock
        could_map.append(lock.acquire(blocking=False))
        if could_map[-1]:
            lock.release()

    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(
            GridLauncher, "enqueue", lambda x: (enqueue(x), pool.submit(try_the_lock).result())
        )
        resident = twinfer.load(network(), device=gpu_device).on_device()
        resident.run(), resident.run()
        launches.clear(), could_map.clear()
        resident.run()
    assert not launches
    assert set(could_map) == {False}


def test_a_swapped_handle_is_noticed(warm):
    memory, run = warm
    connection = memory.get_output_connection(1)[0]
    factory = connection.handle.get_tensor().backend.tensor_handle_factory
    other = factory.create_tensor_handle(twinfer.TensorInfo(SHAPE), False)
    other.allocate()
    for connection in memory.get_output_connection(1):
        connection.handle = other
    run(x := noise())
    with other.mapped() as z:
        np.testing.assert_array_equal(z, expected(x)["z"])
    run(noise())
    other.free()
    with pytest.raises(twinfer.ExecutionError, match="no storage"):
        run(noise())


def test_freeing_drops_the_bytes(warm):
    memory, run = warm
    host = weakref.ref(memory.buffers[0].host.base)
    memory.free()
    gc.collect()
    assert host() is None
    run(noise())


def test_resident_runs_chain_and_stay_bound(backend, launches):
    model = twinfer.load(network(), backend)
    first = model.on_device()
    second = model.on_device({"x": first.outputs["z"]})
    for _ in range(3):
        launches.clear()
        with first.inputs["x"].mapped() as elements:
            elements[...] = x = noise()
        first.run(), second.run()
        with second.outputs["y"].mapped() as y:
            np.testing.assert_array_equal(y, expected(expected(x)["z"])["y"])
    assert not launches
    with first.inputs["x"].mapped(), pytest.raises(twinfer.StateError, match=r"mapped|MAPPED"):
        first.run()
    with pytest.raises(twinfer.BindingError, match="must be a TensorHandle"):
        model.on_device({"x": x})


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_limits_the_helpers(threads, require_device, monkeypatch):
    backend = twinfer.backend("opencl", require_device("cpu"), threads)
    asked = set()
    monkeypatch.setattr(
        thread_pool_of(backend.device), "start_helpers", lambda helpers, program: asked.add(helpers)
    )
    np.testing.assert_equal(
        twinfer.load(network(), backend).run({"x": (x := noise())}), expected(x)
    )
    assert asked <= {threads - 1}


def test_runs_leave_nothing_behind(device):
    model, inputs = twinfer.load(network(), device=device), {"x": noise()}

    def census(runs):
        for _ in range(runs):
            model.run(inputs)
            model.on_device().run()
        gc.collect()
        kinds = map(type, gc.get_objects())
        return Counter(k for k in kinds if str(k.__module__).startswith(("twinfer", "pyopencl")))

    before = census(3)
    assert not census(10) - before


def test_a_replay_follows_the_handles_that_were_imported(device):
    builder = twinfer.NetworkBuilder()
    builder.output(builder.add(ops.Elementwise(ops.Function.NEG), builder.input("x", (4,))), "y")
    model = twinfer.load(builder.build(), device=device)
    first, second = model.on_device(), model.on_device()
    second.memory = first.memory
    for turn, held in enumerate([first] * 4 + [second] * 4 + [first, second]):
        with held.inputs["x"].mapped() as x:
            x[...] = turn
        held.run()
        with held.outputs["y"].mapped() as y:
            assert y.tolist() == [-turn] * 4
