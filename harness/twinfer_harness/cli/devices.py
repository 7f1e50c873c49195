"""`twinfer devices`."""

from typing import TYPE_CHECKING

import typer

from twinfer.errors import DeviceError
from twinfer_harness.cli.terminal import Exit, progress, say, table

if TYPE_CHECKING:
    from twinfer_accel.devices.discovery import DeviceEntry

_FAULT_LINES = 6


def devices() -> None:
    """List the OpenCL devices, run a small model on each, and say how to mend a broken one."""
    # Importing PyOpenCL takes time that `twinfer --help` need not spend.
    from twinfer_accel.devices import advice
    from twinfer_accel.devices.discovery import candidates, list_devices

    entries, rows, notes, working = list_devices(), [], [], set()
    with progress("Trying a model on each device") as update:
        for index, entry in enumerate(entries):
            update(index, len(entries))
            status, remarks = _try(entry)
            if status == "works":
                working.add(entry)
            notes += [f"{index}: {remark}" for remark in remarks]
            rows.append((index, entry.kind, status, entry.name, entry.driver))
    if rows:
        table(("index", "kind", "status", "name", "driver"), rows, range(1))
    for note in notes:
        say(note)
    default = next((entry for entry in candidates(None) if entry in working), None)
    if default is None:
        say(f"No default device works; {advice.how_to_get_a_cpu_device()}", stderr=True)
        raise typer.Exit(Exit.NO_DEVICE)
    say(f"Default: {entries.index(default)}")


def _try(entry: "DeviceEntry") -> tuple[str, list[str]]:
    """A device's status, and what else its user should know."""
    from twinfer_accel.devices import trials

    if entry.defect:
        return "unusable", [entry.defect]
    try:
        way = trials.try_device(entry)
    except DeviceError as error:
        *fault, remedy = str(error).splitlines()
        return "broken", [*fault[:_FAULT_LINES], remedy]
    remarks = []
    if entry.substituted_cpu and entry.kind == "cpu":
        remarks.append(f"PoCL does not know this CPU, so it compiles for {entry.substituted_cpu}")
    if way is not trials.ways(entry)[0]:
        remarks.append("calling its code directly fails, so runs take the slower way through PoCL")
    return "works", remarks
