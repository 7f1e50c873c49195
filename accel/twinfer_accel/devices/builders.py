"""Builds in child processes, since threads do not speed a build up. Each fills the cache."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from twinfer_accel.devices.discovery import DeviceEntry, list_devices
from twinfer_accel.devices.scratch import scratch_folder

_MOST_BUILDERS = 8
_CHILD = "from twinfer_accel.devices.compiler import build_for_parent; build_for_parent()"


def builders() -> int:
    """How many programs can be built at once."""
    if not has_interpreter():
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST_BUILDERS)


def has_interpreter() -> bool:
    """A frozen or embedding application is no Python that could be started again."""
    return not getattr(sys, "frozen", False) and "python" in Path(sys.executable or "").name.lower()


@contextmanager
def child_build(
    entry: DeviceEntry, source: str, names: Sequence[str], is_team: bool
) -> Iterator["subprocess.Popen[bytes]"]:
    """The child is killed if the block is left first. It never imports the user's script."""
    with tempfile.TemporaryFile(dir=scratch_folder()) as order:
        order.write(json.dumps([list_devices().index(entry), source, names, is_team]).encode())
        order.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],
            stdin=order,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )
    try:
        yield child
    finally:
        child.kill()
        child.wait()
