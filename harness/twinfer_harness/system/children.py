"""Child processes that leave Ctrl-C to their parent, and never outlive it."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

_CONTEXT = multiprocessing.get_context("spawn")
"""An OpenCL driver does not survive a fork, so a child starts afresh."""


def start_server(serve: Callable[[Connection], None]) -> tuple[BaseProcess, Connection]:
    """A child that calls `serve` with the other end of the pipe."""
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=_serve, args=(serve, theirs), daemon=True)
    with _holding_interrupts():
        process.start()
    theirs.close()
    return process, ours


@contextmanager
def worker(count: int = 1) -> Iterator[ProcessPoolExecutor]:
    """A pool of `count` children, which an interrupt does not wait for."""
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(count, _CONTEXT, follow_parent) as pool:
        try:
            with _holding_interrupts():
                for _ in range(count):
                    pool.submit(int)  # A task that finds no idle child starts one.
            yield pool
        except KeyboardInterrupt:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            raise


@contextmanager
def _holding_interrupts() -> Iterator[None]:
    """A child inherits the mask, so Ctrl-C prints no traceback while it is still importing."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting the tracker lifts the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(serve: Callable[[Connection], None], pipe: Connection) -> None:
    follow_parent()
    serve(pipe)


def follow_parent() -> None:
    """Make this child ignore Ctrl-C, and end as soon as its parent has, however that ended."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def end_with_parent() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    if sys.platform == "linux":
        import fcntl

        # A driver that hangs may hold the interpreter's lock, so that the thread never runs.
        # The parent's pipe now sends SIGIO when it closes, which ends a process without Python.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
