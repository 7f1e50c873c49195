"""Times each step of a model in its place, with the caches as the steps before leave them."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pyopencl as cl

from twinfer.compiled import CompiledModel
from twinfer.graph.types import Array
from twinfer.runtime.plan import Step, StepKind
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device, driver_errors
from twinfer_accel.kernels.code import Choice
from twinfer_accel.launchers.grid import GridLauncher, binding_order
from twinfer_accel.memory.storage import buffer_of

_MAX_RUNS = 30


class StepTime(NamedTuple):
    step: Step
    seconds: float
    choice: Choice | None = None


def step_times(
    device: Device, model: CompiledModel, inputs: Mapping[str, Array], seconds: float
) -> list[StepTime]:
    """For each step that runs a kernel, the lower quartile of about `seconds` of runs."""
    timer = _by_the_clock if device.target.is_cpu else _by_events
    runs: list[list[StepTime]] = []
    stop = 0.0
    for run in timer(device, model, inputs):
        stop = stop or time.perf_counter() + seconds
        runs.append(run)
        if len(runs) > _MAX_RUNS or (len(runs) > 1 and time.perf_counter() > stop):
            break
    return [
        times[0]._replace(seconds=sorted(x.seconds for x in times)[len(times) // 4])
        for times in zip(*runs[1:])
    ]


def _by_events(
    device: Device, model: CompiledModel, inputs: Mapping[str, Array]
) -> Iterator[list[StepTime]]:
    """One real run binds the kernels. They are then repeated on a queue that times them."""
    bound: list[GridLauncher] = []
    steps: list[tuple[Step, list[GridLauncher]]] = []

    def observe(step: Step, handles: list[TensorHandle]) -> None:
        if bound:
            steps.append((step, bound.copy()))
            bound.clear()

    memory, token = model.create_working_mem_handle(), binding_order.set(bound)
    try:
        model.run_in(memory, inputs, observe)
    finally:
        binding_order.reset(token)
    queue = cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    while True:
        with driver_errors("timing kernels"):
            events = [[launcher.enqueue_on(queue) for launcher in own] for _, own in steps]
            queue.finish()
            spans = [sum(x.profile.end - x.profile.start for x in own) for own in events]
        yield [
            StepTime(step, span * 1e-9, own[0].kernel.choice)
            for (step, own), span in zip(steps, spans)
        ]


def _by_the_clock(
    device: Device, model: CompiledModel, inputs: Mapping[str, Array]
) -> Iterator[list[StepTime]]:
    """A CPU's steps are no launches of their own, so each is waited for."""
    run: list[StepTime] = []
    start = 0.0

    def observe(step: Step, handles: list[TensorHandle]) -> None:
        nonlocal start
        if step.kind is StepKind.KERNEL:
            buffer_of(handles[0].get_tensor().kernel_access()).settle()
            run.append(StepTime(step, time.perf_counter() - start))
        start = time.perf_counter()

    memory = model.create_working_mem_handle()
    while True:
        run, start = [], time.perf_counter()
        model.run_in(memory, inputs, observe)
        yield run
