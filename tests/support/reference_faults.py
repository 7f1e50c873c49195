"""Faults planted in the reference backend, which needs no compiler. Each is a `Job.context`."""

import os
import signal
from unittest import mock

import numpy as np

from twinfer import DeviceError, UnsupportedError, ops
from twinfer.numpy_backend.backend import NumpyBackend, NumpyWorkload
from twinfer.numpy_backend.operators import evaluate


def changing(kind, change):
    """`change(op, operands, result)` edits the result of every operator of this kind."""

    def faulty(self, op, operands):
        results = [np.array(result) for result in evaluate(op, operands)]
        if isinstance(op, kind):
            change(op, operands, results[0])
        return results

    return mock.patch.object(NumpyWorkload, "evaluate", faulty)


def dropped_channel_tail():
    """A convolution's channels after its last whole vector of 8, if it has one, stay zero."""

    def drop(op, operands, y):
        channels = np.moveaxis(y, op.layout.channel_axis(y.ndim), 0)
        if len(channels) > 8:
            channels[len(channels) // 8 * 8 :] = 0

    return changing(ops.Conv, drop)


def crashing_convolution():
    return changing(ops.Conv, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def _failing_to_load_convolutions(error):
    create = NumpyBackend.create_workloads

    def faulty(self, groups):
        if any(isinstance(c.op, ops.Conv) for group in groups for c in group.components):
            raise error
        return create(self, groups)

    return mock.patch.object(NumpyBackend, "create_workloads", faulty)


def refused_convolution():
    return _failing_to_load_convolutions(UnsupportedError("there is no Conv"))


def uncompilable_convolution():
    return _failing_to_load_convolutions(DeviceError("the Conv kernel does not compile"))
