"""Stand-ins for loading a file, which fail in each way that the campaign must see."""

import os
import signal

import numpy as np

from twinfer.importers.translation import blaming


def _disguised():
    with blaming("a node is invalid"):
        raise TypeError


def _spin():
    signal.setitimer(signal.ITIMER_PROF, 0.01)
    while True:
        pass


FAULTS = {
    "ZeroDivisionError": lambda: 1 / 0,
    "TypeError": _disguised,
    "MemoryError": lambda: np.empty(2**31, np.uint8),
    "out of time": _spin,
    "status 7": lambda: os._exit(7),
}
"""By the symptom that the outcome names."""


def faulty(path, number):
    [*FAULTS.values()][number]()
