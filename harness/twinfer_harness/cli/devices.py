"""`twinfer devices`."""

import typer

from twinfer.errors import DeviceError
from twinfer_harness.cli.terminal import Exit, progress, say, table
from twinfer_harness.system.children import Child, ChildDiedError


def devices() -> None:
    """List the OpenCL devices, try a kernel on each, and say how to mend a broken one."""
    # Importing PyOpenCL takes time that `twinfer --help` need not spend.
    from twinfer_accel.devices import advice
    from twinfer_accel.devices.discovery import candidates, list_devices

    entries, rows, notes, working = list_devices(), [], [], set()
    with progress("Trying a kernel on each device") as update:
        for index, entry in enumerate(entries):
            update(index, len(entries))
            if (fault := _in_a_child(index)) is None:
                working.add(entry)
            else:
                remedy = advice.how_to_get_a_linker() if entry.is_pocl else "update its driver"
                notes += [f"{index}: {line}" for line in (*fault.splitlines()[:6], remedy)]
            if entry.substituted_cpu and entry.kind == "cpu":
                name = entry.substituted_cpu
                notes.append(f"{index}: PoCL does not know this CPU, so it compiles for {name}")
            status = "works" if entry in working else "broken"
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


def _in_a_child(index: int) -> str | None:
    """What is wrong with a device. A driver may crash, as two PoCLs do if both compile."""
    with Child() as child:
        try:
            child.call(_try_a_kernel, index)
        except ChildDiedError:
            return "its driver crashed"
        except DeviceError as error:
            return str(error)
    return None


def _try_a_kernel(index: int) -> None:
    from twinfer_accel.devices.device import open_device

    open_device(index).try_a_kernel()
