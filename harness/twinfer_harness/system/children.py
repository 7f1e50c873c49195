"""Child processes that leave Ctrl-C to their parent, and never outlive it."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from twinfer.errors import DeviceError, TwinferError
from twinfer_harness.system.host import too_large

_T = TypeVar("_T")
_CONTEXT = multiprocessing.get_context("spawn")
"""An OpenCL driver does not survive a fork, so a child starts afresh."""
_STARTING = threading.Lock()
# A child prints a traceback if its parent ends while another thread is still starting it.
atexit.register(_STARTING.acquire, timeout=5)


class ChildDiedError(DeviceError):
    """A child process ended before it answered."""


class TaskError(Exception):
    """A task raised something other than a `TwinferError`. The child prints the traceback."""


class Child:
    """A process that runs one task after another. Tasks and their arguments must pickle."""

    def __init__(self) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._is_used = False
        self.process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        with _STARTING, _holding_interrupts():
            self.process.start()
        theirs.close()

    def call(
        self, function: Callable[..., _T], *arguments: object, seconds: float | None = None
    ) -> _T:
        self.start(_call, function, *arguments)
        result: _T = self.receive(seconds)
        return result

    def start(self, task: Callable[..., object], *arguments: object) -> None:
        """Begin `task(pipe, *arguments)`. What it returns is its last message on the pipe."""
        self._is_used = True
        self.send((task, arguments))

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` says how the child died.
            self._pipe.send(message)

    def receive(self, seconds: float | None = None) -> Any:
        """The task's next message. Raises its error, `ChildDiedError` or `TimeoutError`."""
        try:
            if not self._pipe.poll(seconds):
                raise TimeoutError
            message = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            raise ChildDiedError(f"a child process crashed: {self.cause_of_death}") from None
        if isinstance(message, Exception):
            raise message
        return message

    @property
    def cause_of_death(self) -> str:
        return cause_of_death(self.process.exitcode)

    def close(self) -> None:
        if self._is_used:  # Else it may still be starting, and has nothing to finish.
            self._pipe.close()
            self.process.join(1)
        self.process.kill()
        self.process.join()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self.process.kill()
        self.close()


def cause_of_death(status: int | None) -> str:
    if status is not None and status < 0:
        with suppress(ValueError):
            return f"{signal.Signals(-status).name}, {signal.strsignal(-status)}"
    return f"its process ended with status {status}"


@contextmanager
def _holding_interrupts() -> Iterator[None]:
    """Block Ctrl-C. A child inherits that, and so prints no traceback while it imports."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting the tracker lifts the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _call(parent: Connection, function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


def _serve(parent: Connection) -> None:
    follow_parent()
    with suppress(EOFError, ConnectionError):  # The parent has left.
        while True:
            task, arguments = parent.recv()
            try:
                answer = task(parent, *arguments)
            except TwinferError as error:
                answer = error
            except MemoryError as error:
                answer = too_large(error)
            except Exception as error:
                parent.send(TaskError(repr(error)))
                traceback.print_exc()
                continue
            parent.send(answer)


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
