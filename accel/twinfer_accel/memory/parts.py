"""Shares a large copy out among threads, since one core copies more slowly than a GPU's bus."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from twinfer_accel.kernels.index import ceil_div

_SMALLEST_PART, _PAGE = 2**20, 4096
_THREADS = min(os.cpu_count() or 1, 6)
"""More would wait for the interpreter."""
_SHARES = (4, 5, 6, 7, 8, 8, 6)
"""The parts' sizes. They end one after another, so the bus takes one while the rest are copied."""


@functools.cache
def _errands() -> SimpleQueue[Callable[[], None]]:
    """Helpers run whatever is put here. An executor would take as long as a part to wake them."""
    errands: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            errands.get()()

    # No thread can be started once the main one has ended.
    with contextlib.suppress(RuntimeError):
        for _ in range(_THREADS - 1):
            threading.Thread(target=serve, name="twinfer-copy", daemon=True).start()
    return errands


def in_parts(size: int, take: Callable[[slice], None]) -> None:
    """Have this thread and its helpers `take` the parts of `size` bytes, each the next one left."""
    shares = _SHARES[: size // _SMALLEST_PART]
    if len(shares) < 2:
        take(slice(0, size))
        return
    unit = ceil_div(size, sum(shares) * _PAGE) * _PAGE
    ends = itertools.accumulate((share * unit for share in shares), initial=0)
    parts = iter([slice(start, stop) for start, stop in itertools.pairwise(ends)])
    endings: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        for part in parts:
            try:
                take(part)
            except BaseException as error:
                endings.put(error)
            else:
                endings.put(None)

    for _ in range(min(len(shares), _THREADS) - 1):
        _errands().put(work)
    work()
    for error in filter(None, [endings.get() for _ in shares]):
        raise error
