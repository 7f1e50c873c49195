"""The priority thread pool."""

import threading
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

from support.networks import answers, blanks, operands, two_by_two
from twinfer import ArgumentError, Priority, StateError, Status, Threadpool

PRIORITIES = {priority.name[0]: priority for priority in Priority}


def pool_of(backend, threads):
    runtime = backend.create_runtime()
    network_id = runtime.load_network(two_by_two())
    handles = [runtime.create_working_mem_handle(network_id) for _ in range(threads)]
    return Threadpool(threads, runtime, handles), network_id


def schedule(pool, network_id, priority, notify):
    bindings = enumerate(operands()), enumerate(blanks())
    pool.schedule(network_id, *bindings, priority, SimpleNamespace(notify=notify))


def test_every_job_is_run_and_notified_once(backend):
    pool, network_id = pool_of(backend, 3)
    notices, results, inputs = [], [blanks() for _ in range(12)], {}
    callback = SimpleNamespace(notify=lambda *notice: notices.append(notice))
    with pool:
        for seed, outputs in enumerate(results):
            inputs.update(enumerate(operands(seed)))
            pool.schedule(network_id, inputs, enumerate(outputs), Priority.MEDIUM, callback)
    assert_array_equal(results, [answers(*operands(seed)) for seed in range(12)])
    assert [(status, start <= end) for status, (start, end) in notices] == [
        (Status.SUCCESS, True)
    ] * 12


@pytest.mark.parametrize(
    "expected", ["HHHMHHHMHHHMHHHLHHHMHML", "MMMLMMMLML", "HHHLHHHLH", "HHHMHHHMHHHMHHHMH"]
)
def test_lower_priorities_get_a_turn_and_each_queue_is_fifo(backend, expected):
    pool, network_id = pool_of(backend, 1)
    started, queued, order = threading.Event(), threading.Event(), []

    def hold_the_thread(status, times):
        started.set()
        queued.wait(60)

    with pool:
        schedule(pool, network_id, Priority.HIGH, hold_the_thread)
        started.wait(60)
        for position, letter in sorted(enumerate(expected), key=lambda job: job[1], reverse=True):
            schedule(pool, network_id, PRIORITIES[letter], lambda *_, n=position: order.append(n))
        queued.set()
    assert order == list(range(len(expected)))


def test_a_failed_job_or_callback_is_logged_and_the_pool_goes_on(backend, caplog):
    pool, network_id = pool_of(backend, 1)
    statuses = []

    def note_and_fail(status, times):
        statuses.append(status)
        raise RuntimeError("from the callback")

    with pool:
        pool.schedule(network_id, {}, {}, Priority.LOW, SimpleNamespace(notify=note_and_fail))
        schedule(pool, network_id, Priority.LOW, note_and_fail)
    assert statuses == [Status.FAILURE, Status.SUCCESS]
    assert "BindingError" in caplog.text


def test_misuse_is_refused(backend):
    runtime = backend.create_runtime()
    handle = runtime.create_working_mem_handle(runtime.load_network(two_by_two()))
    for threads, handles in [(2, [handle]), (2, [handle, handle]), (0, [])]:
        with pytest.raises(ArgumentError):
            Threadpool(threads, runtime, handles)
    with Threadpool(1, runtime, [handle]) as pool:
        for network_id, priority in [(-1, Priority.LOW), (handle.get_network_id(), 5)]:
            with pytest.raises(ArgumentError):
                schedule(pool, network_id, priority, print)
    with pytest.raises(StateError):
        schedule(pool, handle.get_network_id(), Priority.LOW, print)
