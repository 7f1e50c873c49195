"""Bisection names the mechanism that a fault lives in."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import twinfer
from support import reference_faults as faults
from support.checking import Sketch
from twinfer import Options, ops
from twinfer.compiler import storage
from twinfer.numpy_backend.backend import NumpyStream, NumpyWorkload
from twinfer_harness.isolation import Job
from twinfer_harness.search.cures import find_cures
from twinfer_harness.verdict import Verdict


def network():
    s = Sketch()
    x = s.add(ops.Pad(((0, 0), (0, 0), (1, 1), (1, 1))), s.x(1, 3, 4, 4))
    y = s.relu(s.conv(x, 12, (3, 3), layout="NCHW"))
    z = s.add(ops.Softmax(1), s.x(1, 12, 4, 4))
    return s.done(s.add(ops.Softmax(2), s.add(ops.Concat(1), y, z)))


def when_fused():
    return faults.at_twelve_channels(lambda workload, y: y * len(workload.group.components))


def when_padded():
    def act(workload, y):
        return y + np.float32(any(workload.group.components[0].op.window.pads[0]))

    return faults.at_twelve_channels(act)


def misplaced_windows():
    windows_of = storage.windows_of

    def at_the_start(*arguments):
        return {x: replace(view, origin=(0,) * 4) for x, view in windows_of(*arguments).items()}

    return mock.patch.object(storage, "windows_of", at_the_start)


@pytest.mark.parametrize(
    ("fault", "cures"),
    [
        (when_fused, ["no fusion"]),
        (when_padded, ["no fold_pad_into_convolution2d"]),
        (misplaced_windows, ["no sub-tensors"]),
        (faults.last_channel_lost, []),
    ],
)
def test_the_cure_is_named(fault, cures):
    job = Job(network(), "reference", options=Options(), context=fault)
    assert job.run().verdict is Verdict.DISAGREE
    assert find_cures(job, Options(), Job.run) == cures


def test_a_bad_placement_is_cured_by_private_memory():
    class Heap(twinfer.MemoryStrategy):
        def optimize(self, blocks):
            return [twinfer.MemBin(blocks, max(block.mem_size for block in blocks))]

    job = Job(network(), "reference", strategy=Heap())
    assert find_cures(job, Options(), Job.run) == ["no memory reuse"]


def test_a_race_is_cured_by_waiting():
    state = {"waited": True}

    def racing(workload, y):
        return y + np.float32(not state["waited"])

    def run(workload_run):
        def wrapped(self, descriptor, stream):
            workload_run(self, descriptor, stream)
            state["waited"] = self.group.context.backend.log is not None

        return wrapped

    with (
        mock.patch.object(NumpyWorkload, "_run", run(NumpyWorkload._run)),
        mock.patch.object(NumpyStream, "finish", side_effect=partial(state.update, waited=True)),
        faults.at_twelve_channels(racing),
    ):
        s = Sketch()
        x = s.add(ops.Softmax(1), s.x(1, 3, 4, 4))
        job = Job(s.done(s.conv(x, 12, (1, 1), layout="NCHW")), "reference")
        assert "untraced" in job.run().findings[0].message
        assert find_cures(job, Options(), Job.run) == ["waiting after every kernel"]
