"""The host's side of a CPU's team: lists of steps, and the threads that do them."""

import atexit
import contextlib
import ctypes
import itertools
import threading
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from twinfer.errors import DeviceError
from twinfer.graph.types import Array
from twinfer_accel.devices.driver import Process, driver_errors
from twinfer_accel.devices.machine_code import libc
from twinfer_accel.devices.program import TeamProgram
from twinfer_accel.execution.cpu.headcount import Headcount
from twinfer_accel.host_memory import aligned_bytes
from twinfer_accel.kernels.cpu import team

_GROUPS_PER_WORKER = 4
"""PoCL deals out groups in shrinking runs. With this many, every thread gets some."""
_WORKERS = 3
"""The position of their count among a job's words."""
_STACK_BYTES = 2 * 2**20
"""Twice what a step's private arrays may take."""


class _Stack(threading.local):
    """A thread with a small stack leaves its jobs to the driver's threads."""

    def __init__(self) -> None:
        self.is_large = False
        if team.CALLER_LEADS:
            size = ctypes.c_size_t()
            attributes = ctypes.create_string_buffer(128)
            if not libc().pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
                libc().pthread_attr_getstacksize(attributes, ctypes.byref(size))
                libc().pthread_attr_destroy(attributes)
            self.is_large = size.value >= _STACK_BYTES


_stack = _Stack()


@dataclass(frozen=True, eq=False)
class TeamStep:
    program: TeamProgram
    words: tuple[int, ...]
    arrays: Sequence[Array]
    """Its constants and its scratch, if it has them. They must outlive a job."""


class ThreadPool:
    """The work-groups that help callers with their jobs, and leave when none has come lately."""

    def __init__(self, context: cl.Context) -> None:
        counters = aligned_bytes(4 * team.Pool.SIZE)
        self.address = counters.ctypes.data
        self._counters = counters.data.cast("I")
        self._departed = int(team.Pool.DEPARTED)
        self._launched = 0
        self._launching = threading.Lock()
        self._kernel: cl.Kernel | None = None
        self._preparing: threading.Thread | None = None
        with driver_errors("starting threads"):
            unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
            self._queue = cl.CommandQueue(context, properties=unordered)
            self._memory = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=counters)
        atexit.register(self._dismiss)

    @property
    def is_ready(self) -> bool:
        return self._kernel is not None

    def start_helpers(self, helpers: int, program: TeamProgram) -> None:
        """Launch as many helpers as are missing, without waiting for them. Any program will do."""
        if (self._launched - self._counters[self._departed]) % 2**32 >= helpers:
            return
        with self._launching, driver_errors("starting threads"):
            if self._preparing is None:
                self._preparing = threading.Thread(
                    target=self._prepare, args=[program], daemon=False
                )
                with contextlib.suppress(RuntimeError):  # The interpreter may be ending.
                    self._preparing.start()
            if self._kernel is None:
                return
            missing = helpers - (self._launched - self._counters[self._departed]) % 2**32
            if missing > 0 and not self._counters[team.Pool.IS_DISMISSED]:
                self._counters[team.Pool.LEADERS_CORE] = libc().sched_getcpu() % 2**32
                # An interrupt is raised after a call, so here it cannot part the count and launch.
                self._launched += missing
                cl.enqueue_nd_range_kernel(self._queue, self._kernel, (missing,), (1,))
                self._queue.flush()

    def _prepare(self, program: TeamProgram) -> None:
        """Make the helpers' kernel. That may take longer than a run does, so none waits."""
        try:
            kernel = program.kernel(team.NAME)
        except DeviceError as error:
            warnings.warn(f"runs will use one thread: {error}", RuntimeWarning, stacklevel=1)
            return
        kernel.set_arg(0, self._memory)
        kernel.set_arg(1, np.int32(team.Task.HELP))
        self._kernel = kernel

    def _dismiss(self) -> None:
        """Stop the helpers before their counters are freed, though daemon threads run on."""
        if Process.is_forked:
            # A helper may have held the queue's lock at the fork, so releasing it could hang.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._launching:
            self._counters[team.Pool.IS_DISMISSED] = 1
        self._queue.finish()


class Job:
    """Steps that `workers` threads do in order. `table` holds their words, end to end."""

    def __init__(
        self, steps: Sequence[TeamStep], workers: int, pool: ThreadPool, queue: cl.CommandQueue
    ) -> None:
        self.table = np.array([word for step in steps for word in step.words], np.uint64)
        self._steps, self._pool, self._queue = steps, pool, queue
        workers = min(workers, max((step.words[2] for step in steps), default=1))
        self._helpers = workers - 1
        self._counters = aligned_bytes(4 * team.LINE * (1 + len(steps) * (workers + 1)))
        self._parts: list[tuple[TeamProgram, Array, ctypes.c_void_p]] = []
        """A launch runs the steps of one program, but a caller those of any."""
        start = self.table.ctypes.data
        for _, run in itertools.groupby(steps, lambda x: bool(x.program.code) or x.program):
            part = list(run)
            fields = (start, self._counters.ctypes.data, len(part), workers, pool.address)
            words = np.array(fields, np.uint64)
            self._parts.append((part[0].program, words, ctypes.c_void_p(words.ctypes.data)))
            start += self.table.itemsize * sum(len(step.words) for step in part)
        self._headcount = Headcount() if self._helpers else None
        self._launches: dict[int, tuple[cl.Kernel, cl.Buffer]] = {}

    def run(self) -> None:
        """Do every step, and return when they are done."""
        if Process.is_forked:
            Process.require_unforked()
        for program, words, address in self._parts:
            if program.code is None or not _stack.is_large:
                self._launch(program, words)
                continue
            if (headcount := self._headcount) is None:
                program.code.lead(address)
            elif headcount.untimed_runs:
                headcount.untimed_runs -= 1
                if headcount.is_helped:
                    self._pool.start_helpers(self._helpers, program)
                program.code.lead(address)
            else:
                self._time(headcount, program, words, address)

    def _time(
        self, headcount: Headcount, program: TeamProgram, words: Array, address: ctypes.c_void_p
    ) -> None:
        """Do one run of a trial. It does not count until helpers can be had."""
        assert program.code is not None
        start = time.perf_counter()
        if headcount.is_helped:
            self._pool.start_helpers(self._helpers, program)
        program.code.lead(address)
        if self._pool.is_ready:
            headcount.note(time.perf_counter() - start)
            words[_WORKERS] = 1 + self._helpers * headcount.is_helped

    def _launch(self, program: TeamProgram, words: Array) -> None:
        with driver_errors("running a job"):
            if id(words) not in self._launches:
                kernel = program.kernel(team.NAME)
                own = words.copy()
                own[_WORKERS] = 1 + self._helpers
                memory = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=own)
                kernel.set_arg(0, memory)
                kernel.set_arg(1, np.int32(team.Task.WORK))
                self._launches[id(words)] = kernel, memory
            groups = (1 + self._helpers * _GROUPS_PER_WORKER,)
            try:
                cl.enqueue_nd_range_kernel(self._queue, self._launches[id(words)][0], groups, (1,))
            finally:
                self._queue.finish()
