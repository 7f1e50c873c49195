"""Threads that run inferences in order of priority."""

import enum
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from twinfer.errors import ArgumentError, StateError
from twinfer.runtime.bindings import Bindings, as_pairs
from twinfer.runtime.runtime import Runtime
from twinfer.runtime.working_memory import WorkingMemHandle

_TURN = 3
"""After so many jobs of one priority, the next lower one gets a turn."""

_log = logging.getLogger(__name__)


class Priority(enum.Enum):
    HIGH = enum.auto()
    MEDIUM = enum.auto()
    LOW = enum.auto()


class Status(enum.Enum):
    SUCCESS = enum.auto()
    FAILURE = enum.auto()


class ExecutionCallback(Protocol):
    def notify(self, status: Status, times: tuple[float, float], /) -> None:
        """Called once for each job, with its start and end by `time.perf_counter`."""


@dataclass(frozen=True)
class _Job:
    network_id: int
    inputs: Bindings
    outputs: Bindings
    callback: ExecutionCallback


class Threadpool:
    """`handles` holds one working-memory handle for each thread, for each network to be run.

    The cause of a failed job goes to the logger `twinfer.runtime.threadpool`.
    """

    def __init__(
        self, num_threads: int, runtime: Runtime, handles: Sequence[WorkingMemHandle]
    ) -> None:
        by_network: defaultdict[int, list[WorkingMemHandle]] = defaultdict(list)
        for handle in dict.fromkeys(handles):
            by_network[handle.get_network_id()].append(handle)
        if {len(own) for own in by_network.values()} != {num_threads}:
            raise ArgumentError(f"each network needs {num_threads} handles, one for each thread")
        self._runtime, self._handles = runtime, dict(by_network)
        self._queues: dict[Priority, deque[_Job]] = {priority: deque() for priority in Priority}
        self._streaks = dict.fromkeys(Priority, 0)
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(index,), daemon=True)
            for index in range(num_threads)
        ]
        for thread in self._threads:
            thread.start()

    def schedule(
        self,
        network_id: int,
        inputs: Bindings,
        outputs: Bindings,
        priority: Priority,
        callback: ExecutionCallback,
    ) -> None:
        if network_id not in self._handles:
            raise ArgumentError(f"the pool has no handles for network {network_id!r}")
        if not isinstance(priority, Priority):
            raise ArgumentError(f"{priority!r} is not a Priority")
        job = _Job(network_id, as_pairs(inputs), as_pairs(outputs), callback)
        with self._changed:
            if self._closed:
                raise StateError("the thread pool is closed")
            self._queues[priority].append(job)
            self._changed.notify()

    def close(self) -> None:
        """Finish the queued jobs and end the threads."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_job(self) -> _Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or any(self._queues.values()))
            waiting = [priority for priority in Priority if self._queues[priority]]
            if not waiting:
                return None
            chosen = next((p for p in waiting if self._streaks[p] < _TURN), waiting[-1])
            for priority in Priority:
                if priority is chosen:
                    break
                self._streaks[priority] = 0
            self._streaks[chosen] += 1
            job = self._queues[chosen].popleft()
            if not any(self._queues.values()):
                self._streaks = dict.fromkeys(Priority, 0)
            return job

    def _work(self, index: int) -> None:
        while job := self._next_job():
            status, start = Status.SUCCESS, time.perf_counter()
            try:
                self._runtime.execute(self._handles[job.network_id][index], job.inputs, job.outputs)
            except Exception:
                status = Status.FAILURE
                _log.exception("a job of network %d failed", job.network_id)
            try:
                job.callback.notify(status, (start, time.perf_counter()))
            except Exception:
                _log.exception("the callback of a job of network %d failed", job.network_id)
