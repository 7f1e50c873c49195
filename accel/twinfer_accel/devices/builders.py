"""Child processes for builds, which threads do not speed up, and for trials."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from twinfer_accel.devices.scratch import scratch_folder

_MOST_BUILDERS = 8


def builders() -> int:
    """How many programs can be built at once."""
    if not has_interpreter():
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MOST_BUILDERS)


def has_interpreter() -> bool:
    """Whether Python can be started again. A frozen or embedding application cannot."""
    return not getattr(sys, "frozen", False) and "python" in Path(sys.executable or "").name.lower()


@contextmanager
def child_python(
    module: str, order: object, variables: Mapping[str, str] = {}
) -> Iterator["subprocess.Popen[str]"]:
    """Run a module as a program that reads `order` as JSON, and kill it if the block ends first.

    Unlike `multiprocessing`, this never imports the user's script.
    """
    search_path = os.pathsep.join(filter(None, map(str, sys.path)))
    with tempfile.TemporaryFile("w+", dir=scratch_folder()) as stdin:
        json.dump(order, stdin)
        stdin.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **variables, "PYTHONPATH": search_path},
            errors="replace",
        )
    with child:
        try:
            yield child
        finally:
            child.kill()
