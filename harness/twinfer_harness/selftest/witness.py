"""Runs a network without the checker, to learn what a planted fault really changed."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.api.model import load
from twinfer.errors import DeviceError, TwinferError
from twinfer.graph.types import Array
from twinfer.importers import ModelSource
from twinfer.runtime.working_memory import WorkingMemHandle
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.memory.buffer import Buffer
from twinfer_accel.memory.extent import Extent
from twinfer_harness.diffs.trace import copy_of
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.results.result import Result
from twinfer_harness.selftest.planting import PlantingError
from twinfer_harness.system.children import ChildDiedError, TaskError

_PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Testimony:
    """Of plain, replayed and resident runs on two sets of inputs."""

    outputs: list[Array]
    """Empty if a run raised an error."""
    memory: bytes
    """A digest of all working memory after each step."""

    def differs_from(self, clean: "Testimony") -> bool:
        ours, theirs = ([x.tobytes() for x in side.outputs] for side in (self, clean))
        return self.memory != clean.memory or ours != theirs

    def is_close_to(self, clean: "Testimony", tolerance: float) -> bool:
        return bool(self.outputs) and all(
            np.allclose(ours, theirs, rtol=tolerance, atol=tolerance)
            for ours, theirs in zip(self.outputs, clean.outputs)
        )


def check_and_witness(checker: Checker, job: Job) -> tuple[Result, Testimony]:
    """Both happen in the checker's child, so that the programs are built once."""
    result = checker.run(job)
    try:
        return result, checker.child.call(_testify_planted, job, seconds=_PATIENCE_SECONDS)
    except (ChildDiedError, TaskError, TimeoutError):
        raise PlantingError(f"the child process was lost under {job.context}") from None


def _testify_planted(job: Job) -> Testimony:
    with job.context():
        return _testify(job)


def _testify(job: Job) -> Testimony:
    outputs: list[Array] = []
    digest = hashlib.sha256()
    runs = [dict(job.inputs or generate_inputs(job.network, job.seed + turn)) for turn in range(2)]
    try:
        model = CompiledModel(job.network, [OpenCLBackend(job.device)])
        memory = _zeroed(model.create_working_mem_handle())
        # The third and fourth runs are replays.
        plain = [x for inputs in runs * 2 for x in model.run_in(memory, inputs).values()]
        outputs = plain + _resident_outputs(model, runs * 2)
        memory = _zeroed(model.create_working_mem_handle())
        for inputs in runs:
            model.run_in(memory, inputs, lambda *step: digest.update(_contents(memory)))
        if job.origin and job.origin.script:
            digest.update(_generated(job.origin.source, job.origin.script.first, job.device))
    except (DeviceError, PlantingError):
        raise
    except TwinferError as error:
        digest.update(str(error).encode())
    return Testimony(outputs, digest.digest())


def _generated(source: ModelSource, inputs: Mapping[str, Array], device: str | None) -> bytes:
    """All of a sequence's caches after one call, with their spare room."""
    sequence = load(source, OpenCLBackend(device)).sequence()
    sequence.run(inputs)
    return b"".join(x.at_capacity().read().tobytes() for x in sequence.residents.values())


def _resident_outputs(model: CompiledModel, runs: list[dict[str, Array]]) -> list[Array]:
    resident = model.on_device()
    outputs: list[Array] = []
    _zeroed(resident.memory)
    for handle in resident.outputs.values():
        with handle.mapped() as elements:
            elements[...] = 0
    for inputs in runs:
        for name, handle in resident.inputs.items():
            with handle.mapped() as elements:
                elements[...] = inputs[name]
        resident.run()
        outputs += map(copy_of, resident.outputs.values())
    return outputs


def _zeroed(memory: WorkingMemHandle) -> WorkingMemHandle:
    memory.allocate()
    _contents(memory, clear=True)
    return memory


def _contents(memory: WorkingMemHandle, clear: bool = False) -> bytes:
    """Straight from the buffers, past the handles and their states."""
    contents = b""
    for buffer in memory.buffers:
        assert isinstance(buffer, Buffer)
        whole = Extent(0, buffer.size)
        buffer.open(whole)
        buffer.wait(whole)
        if clear:
            buffer.host[:] = 0
        contents += buffer.host.tobytes()
        buffer.close(whole)
    return contents
