"""Times each step of a model in its place, with the caches as the steps before leave them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyopencl as cl

from twinfer.api.compiled import CompiledModel
from twinfer.backends.plan import Step, StepKind
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer_accel.devices.device import Device, driver_errors
from twinfer_accel.execution.chains import MemberLauncher
from twinfer_accel.execution.grid import GridLauncher, binding_order
from twinfer_accel.kernels.code import Choice
from twinfer_accel.memory.storage import buffer_of

_MAX_RUNS = 30


class StepTime(NamedTuple):
    step: Step
    seconds: float
    choice: Choice | None = None
    floor: float = 0.0
    """What an idle launch was timed at just before. It differs from process to process."""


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
        times[0]._replace(
            seconds=_lower_quartile([x.seconds for x in times]),
            floor=_lower_quartile([x.floor for x in times]),
        )
        for times in zip(*runs[1:])
    ]


def _lower_quartile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) // 4]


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
    queue = timing_queue(device)
    with driver_errors("timing kernels"):
        empty = cl.Kernel(device.compiler.from_source("__kernel void empty(void) {}"), "empty")
        idle = [_idle_launch(own[0], empty) for _, own in steps]
        while True:
            events = [
                [nothing(queue), *(launcher.launch.enqueue_on(queue) for launcher in own)]
                for (_, own), nothing in zip(steps, idle)
            ]
            queue.finish()
            yield [
                StepTime(step, sum(map(span, timed)), _choice(own), span(floor))
                for (step, own), (floor, *timed) in zip(steps, events)
            ]


def _idle_launch(launcher: GridLauncher, empty: cl.Kernel) -> Callable[[cl.CommandQueue], cl.Event]:
    """A launch like the launcher's own, which does nothing."""
    if isinstance(launcher, MemberLauncher) and launcher.is_chained:
        return launcher.idle().enqueue_on
    return lambda queue: cl.enqueue_nd_range_kernel(queue, empty, (1,), (1,))


def _choice(launchers: Sequence[GridLauncher]) -> Choice | None:
    return next((x.kernel.choice for x in launchers if x.kernel.choice), None)


def timing_queue(device: Device) -> cl.CommandQueue:
    with driver_errors("creating a queue"):
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(device.context, properties=timed)


def span(event: cl.Event) -> float:
    """In seconds."""
    return max(event.profile.end - event.profile.start, 1) * 1e-9


def _by_the_clock(
    device: Device, model: CompiledModel, inputs: Mapping[str, Array]
) -> Iterator[list[StepTime]]:
    """Time each step by waiting for it, since a CPU's steps are no launches of their own."""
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
