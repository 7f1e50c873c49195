"""Ctrl-C ends a command quietly. This module imports nothing slow."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

INTERRUPTED = 130


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Around a whole command: Ctrl-C ends the process without a traceback."""
    was_interrupted = False

    def interrupt(*_: object) -> NoReturn:
        """A second Ctrl-C ends the process at once."""
        nonlocal was_interrupted
        was_interrupted = True
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # In a destructor the exception would be printed, and then forgotten.
        sys.unraisablehook = lambda _: signal.raise_signal(signal.SIGINT)
        raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    is_listening = is_main and signal.getsignal(signal.SIGINT) is not signal.SIG_IGN
    try:
        if is_listening:
            signal.signal(signal.SIGINT, interrupt)
        yield
    except (Exception, KeyboardInterrupt):
        # An extension module that is interrupted while it loads raises an error of its own.
        if was_interrupted:
            sys.exit(INTERRUPTED)
        raise
    finally:
        if is_listening:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
