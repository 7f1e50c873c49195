"""The state diff passes the OpenCL twin, and catches a backend with a planted fault."""

import pytest

import twinfer
from twinfer import State
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.memory.storage import OpenCLStorage
from twinfer_harness.state_machine import StateMismatch, run_state_diff


def test_the_twins_agree(device):
    run_state_diff(lambda: twinfer.backend("opencl", device))


@pytest.mark.full
def test_the_twins_agree_on_many_long_sequences(device):
    run_state_diff(lambda: twinfer.backend("opencl", device), sequences=150, calls=120)


class ReadsBeforeWait(OpenCLStorage):
    def map(self, claim, blocking):
        super().map(claim, blocking=False)
        if blocking:
            super().wait(claim)

    def wait(self, claim):
        self._buffer_mapped_by(claim, "wait for")
        self._pending.discard(claim)


class LosesAnUnmap(OpenCLStorage):
    def unmap(self, claim):
        if claim.region is not None:
            self._buffer_mapped_by(claim, "unmap").open_maps += 1
        super().unmap(claim)


class RunsKernelsOnMappedBuffers(OpenCLStorage):
    def kernel_access(self, claim):
        return self.memory or super().kernel_access(claim)


class FreesToCreated(OpenCLStorage):
    def free(self):
        super().free()
        self._phase = State.CREATED


@pytest.mark.parametrize(
    ("storage", "symptom"),
    [
        (ReadsBeforeWait, r"the view of handle \d+ holds nan"),
        (LosesAnUnmap, "the driver's map counts differ"),
        (RunsKernelsOnMappedBuffers, "the errors of a kernel differ: StateError"),
        (FreesToCreated, "the states differ"),
    ],
)
def test_a_planted_fault_is_caught(require_device, storage, symptom):
    class Faulty(OpenCLBackend):
        def create_storage(self):
            return storage(self.device)

    device = require_device("emulated")
    with pytest.raises(StateMismatch, match=symptom) as caught:
        run_state_diff(lambda: Faulty(device), sequences=300, shrink=False)
    assert "state.start(" in "\n".join(caught.value.__notes__)
