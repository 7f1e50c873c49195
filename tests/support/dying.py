"""Ways for a child process to die or hang."""

import ctypes
import os
import signal
from contextlib import nullcontext

from support import reference_faults


def killed_once(mark, cause=signal.SIGKILL):
    """A `Job.context` that ends the process, unless the file `mark` shows that it did before."""
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), cause)
    return nullcontext()


def dying_once(mark, cause):
    """As `killed_once`, but in the middle of a run."""

    def act(workload, y):
        killed_once(mark, cause)
        return y

    return reference_faults.at_twelve_channels(act)


def hang_with_the_interpreters_lock(*_):
    """As a driver may. No other thread of Python runs meanwhile."""
    library, line = ctypes.PyDLL(None), b"hanging\n"
    library.write(1, line, len(line))
    library.sleep(40)
