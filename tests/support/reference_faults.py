"""Faults planted in the reference backend, which needs no compiler. Each is a `Job.context`."""

import ctypes
import os
import signal
import time
from unittest import mock

import numpy as np

from twinfer import DeviceError, UnsupportedError, ops
from twinfer.numpy_backend.backend import NumpyBackend, NumpyWorkload
from twinfer.numpy_backend.operators import evaluate
from twinfer_harness.diffs.values import ValueJudge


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


def at_twelve_channels(act):
    """Pass the result of the convolution that has twelve channels through `act(workload, y)`."""

    def faulty(self, op, operands):
        results = evaluate(op, operands)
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


def slow_judge():
    step = ValueJudge.step

    def slow(self, stored, *declared):
        time.sleep(1.5 * (stored[0][0].source == "second.out"))
        return step(self, stored, *declared)

    return mock.patch.object(ValueJudge, "step", slow)


def broken_judge():
    return mock.patch.object(ValueJudge, "step", side_effect=KeyError("lost"))
