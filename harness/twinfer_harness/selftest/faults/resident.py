"""Faults that show only in a run from `on_device`."""

from collections.abc import Callable

import numpy as np

from twinfer.api.resident import ResidentRun
from twinfer.backends.workload import WorkingMemDescriptor
from twinfer_harness.selftest.faults.replays import leave_out_of_replays
from twinfer_harness.selftest.planting import Devices, Family, Original, Planter

family = Family("resident runs")


def _watch_for_resident_runs(planter: Planter) -> Callable[[], bool]:
    """A function that tells whether such a run is under way."""
    running: list[ResidentRun] = []

    def run(original: Original, resident: ResidentRun, *given: object) -> None:
        running.append(resident)
        try:
            original(resident, *given)
        finally:
            running.pop()

    planter.wrap(ResidentRun, "run", run)
    return lambda: bool(running)


@family.fault(lambda site: site.is_kernel, on=Devices.BOTH)
def never_launched_when_resident(planter: Planter) -> None:
    is_resident = _watch_for_resident_runs(planter)
    planter.change_launch(lambda launch, handles: None if is_resident() else launch())


@family.fault(lambda site: site.is_kernel and site.is_float, on=Devices.BOTH)
def stored_through_half_when_resident(planter: Planter) -> None:
    is_resident = _watch_for_resident_runs(planter)

    def narrow(launch: Callable[[], None], handles: WorkingMemDescriptor) -> None:
        launch()
        if is_resident():
            with handles.outputs[0].mapped() as elements:
                elements[...] = elements.astype(np.float16)

    planter.change_launch(narrow)


@family.fault(lambda site: site.is_kernel, on=Devices.BOTH)
def kernel_left_out_of_the_resident_replay(planter: Planter) -> None:
    leave_out_of_replays(planter, _watch_for_resident_runs(planter))
