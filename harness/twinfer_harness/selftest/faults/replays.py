"""Faults that spare the first runs, and show only once a run is replayed."""

from collections.abc import Callable, Sequence

import numpy as np

from twinfer.backends.plan import StepKind
from twinfer.graph.types import Array
from twinfer.runtime.execution import Recording
from twinfer_accel.execution.workload import Launch
from twinfer_harness.selftest.planting import Devices, Effect, Family, Original, Planter

family = Family("replays")

Replay = Callable[[Array], bool]
"""Replays the run with this array in place of the site's input or output."""


def leave_out_of_replays(planter: Planter, applies: Callable[[], bool] = lambda: True) -> None:
    def steady_kernels(original: Original, launch: Launch) -> object:
        kernels = original(launch)
        if kernels and planter.is_chosen(launch.workload.group) and applies():
            planter.confirm()
            return []
        return kernels

    planter.wrap(Launch, "steady_kernels", steady_kernels)


def _around_replays(planter: Planter, change: Callable[[Replay, Array], bool]) -> None:
    """`change(replay, array)` stands in for each replay, and gets the caller's array."""
    site = planter.site
    is_input = site.step.kind is StepKind.INPUT
    siblings = [step.guid for step in site.plan.steps if step.kind is site.step.kind]
    slot = siblings.index(site.step.guid)

    def run(
        original: Original, recording: Recording, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> bool:
        xs, ys = list(inputs), list(outputs)
        side = xs if is_input else ys
        if not side:  # A resident run has no arrays.
            return bool(original(recording, xs, ys))

        def replay(array: Array) -> bool:
            side[slot] = array
            return bool(original(recording, xs, ys))

        planter.confirm()
        return change(replay, side[slot])

    planter.wrap(Recording, "run", run)


@family.fault(lambda site: site.is_kernel, on=Devices.BOTH)
def kernel_left_out_of_the_replay(planter: Planter) -> None:
    leave_out_of_replays(planter)


@family.fault(lambda site: site.step.kind is StepKind.INPUT, on=Devices.BOTH)
def replay_reads_the_previous_input(planter: Planter) -> None:
    seen: list[Array] = []

    def late(replay: Replay, array: Array) -> bool:
        previous = seen[-1] if seen else np.zeros_like(array)
        seen.append(array.copy())
        return replay(previous)

    _around_replays(planter, late)


@family.fault(lambda site: site.step.kind is StepKind.INPUT, Effect.CERTAIN, on=Devices.BOTH)
def replay_zeroes_the_callers_input(planter: Planter) -> None:
    def scribble(replay: Replay, array: Array) -> bool:
        has_run = replay(array)
        array[...] = 0
        return has_run

    _around_replays(planter, scribble)


@family.fault(lambda site: site.step.kind is StepKind.OUTPUT, on=Devices.BOTH)
def replay_drops_the_last_output_element(planter: Planter) -> None:
    def short(replay: Replay, array: Array) -> bool:
        has_run = replay(array)
        array.flat[-1] = 0
        return has_run

    _around_replays(planter, short)
