"""Finds a broken linker before PoCL does, which would abort the process."""

import glob
import shutil
import subprocess

from twinfer.errors import DeviceError
from twinfer_accel.devices import advice, trials
from twinfer_accel.devices.builders import has_interpreter
from twinfer_accel.devices.discovery import DeviceEntry
from twinfer_accel.devices.scratch import require_room, scratch_folder
from twinfer_accel.kernels.cpu.team import CALLER_LEADS

_working: set[DeviceEntry] = set()


def require(entry: DeviceEntry) -> None:
    """A quick trial settles the usual case. PoCL may know other folders, so it has the last say."""
    if entry in _working:
        return
    if not shutil.which("ld"):
        raise DeviceError(f"{entry.name} has no linker. {advice.how_to_get_a_linker()}")
    require_room()
    complaint = _trial_link() if CALLER_LEADS and has_interpreter() else None
    if complaint and trials.fault_of(entry, trials.Way.LAUNCHED):
        cure = advice.how_to_get_a_linker()
        raise DeviceError(f"{entry.name} cannot link ({complaint}). {cure}")
    trust(entry)


def trust(entry: DeviceEntry) -> None:
    _working.add(entry)


def _trial_link() -> str | None:
    folders = [f"-L{folder}" for folder in glob.glob("/usr/lib*/gcc/*/*")]
    command = ["ld", "-shared", "-o", str(scratch_folder() / "trial.so"), *folders, "-lgcc", "-lc"]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return str(error)
    return (ended.stderr.strip().partition("\n")[0] or "ld failed") if ended.returncode else None
