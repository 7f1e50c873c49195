"""Faults in the reference twin, which need no compiler. Each is a `Job.context`."""

import ctypes
import time
from unittest import mock

import numpy as np

from twinfer import ops
from twinfer.numpy_backend.backend import NumpyWorkload


def at_twelve_channels(act):
    """Pass the result of the convolution that has twelve channels through `act(workload, y)`."""
    evaluate = NumpyWorkload.evaluate

    def faulty(self, op, operands):
        results = evaluate(self, op, operands)
        is_chosen = isinstance(op, ops.Conv) and len(operands[1]) == 12
        return [act(self, np.array(results[0]))] if is_chosen else results

    return mock.patch.object(NumpyWorkload, "evaluate", faulty)


def last_channel_lost():
    def act(workload, y):
        y[:, -1] = 0
        return y

    return at_twelve_channels(act)


def crash():
    return at_twelve_channels(lambda workload, y: ctypes.string_at(0))


def hang():
    return at_twelve_channels(lambda workload, y: time.sleep(600))
