"""Inputs that have no result end in an error that names the node, and the model lives on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import twinfer
from support.checking import Sketch
from twinfer import ops

TABLE = np.arange(170, dtype=np.float32).reshape(10, 17)
GOOD = {"ids": np.array([3, -10, 9]), "divisors": np.arange(1, 20, dtype=np.int32)}
BAD_ID = {**GOOD, "ids": np.array([3, 50, -70])}
ZERO = {**GOOD, "divisors": GOOD["divisors"] % 19}


def network():
    s = Sketch()
    ids, divisors = s.input("ids", (3,), "int64"), s.input("divisors", (19,), "int32")
    s.output(s.f("neg", s.add(ops.Gather(0), s.constant(TABLE), ids, node="lookup")), "rows")
    s.output(s.f("div", s.constant(np.int32(100)), divisors, name="share"), "shares")
    return s.build()


def assert_good(outputs):
    expected = {"rows": -TABLE[GOOD["ids"]], "shares": 100 // GOOD["divisors"]}
    np.testing.assert_equal(outputs, expected)


def refused(message):
    return pytest.raises(twinfer.OperandError, match=message)


def test_first_runs_and_replays_name_the_node(backend):
    model = twinfer.load(network(), backend)
    for _ in range(3):
        with refused(r"^node 'lookup': .* outside an axis of 10 elements"):
            model.run(BAD_ID)
        for _ in range(3):
            assert_good(model.run(GOOD))
        with refused(r"^node 'share': an integer is divided by zero"):
            model.run(ZERO)
    assert_good(model.run(GOOD))


def test_a_resident_run_names_the_node(backend):
    resident = twinfer.load(network(), backend).on_device()

    def run(inputs):
        for name, array in inputs.items():
            with resident.inputs[name].mapped() as elements:
                elements[...] = array
        resident.run()

    for _ in range(3):
        run(GOOD)
    with refused("'lookup'"):
        run(BAD_ID)
    run(GOOD)
    with resident.outputs["rows"].mapped() as rows:
        np.testing.assert_array_equal(rows, -TABLE[GOOD["ids"]])


def test_each_working_memory_fails_for_itself(backend):
    model, together = twinfer.load(network(), backend).compiled, threading.Barrier(2, timeout=60)

    def failures(inputs):
        memory, count = model.create_working_mem_handle(), 0
        for _ in range(8):
            together.wait()
            try:
                model.run_in(memory, inputs)
            except twinfer.OperandError:
                count += 1
        return count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(failures, [GOOD, BAD_ID])) == [0, 8]


def test_a_remainder_fails_in_any_lane(backend):
    s = Sketch()
    rest = s.f("fmod", s.constant(np.uint8(7)), s.input("b", (20,), "uint8"), name="rest")
    model = twinfer.load(s.done(rest), backend)
    for lane in range(20):
        with refused("'rest'"):
            model.run({"b": (np.arange(20) != lane).astype(np.uint8)})


def test_a_float_may_be_divided_by_zero(backend):
    s = Sketch()
    model = twinfer.load(s.done(s.f("div", s.constant(np.float32(1)), s.input("b", (1,)))), backend)
    (y,) = model.run({"b": np.zeros(1, np.float32)}).values()
    assert y == np.inf
