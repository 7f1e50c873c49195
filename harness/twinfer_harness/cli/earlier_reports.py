"""Removes an earlier run's reports, whose verdict would pass for that of a run that fails."""

import argparse
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from twinfer_harness.system.destinations import (
    HTML_REPORT,
    JSON_REPORT,
    JUNIT_REPORT,
    standard_stream,
)

_REPORTS = {"json": JSON_REPORT, "junit": JUNIT_REPORT, "html": HTML_REPORT}


def remove_earlier_reports(arguments: Sequence[str]) -> None:
    """Remove each report that the command line names for writing, whatever else it says.

    The real parser comes too late: it takes a while to import, and it stops at any mistake.
    """
    if "--help" in arguments:
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in _REPORTS:
        parser.add_argument(f"--{option}", action="append", nargs="?", type=Path, default=[])
    given, _ = parser.parse_known_args(arguments)
    for option, kind in _REPORTS.items():
        for path in filter(None, getattr(given, option)):
            with suppress(OSError):
                is_replaceable = path.is_file() and os.access(path, os.W_OK)
                if is_replaceable and not standard_stream(path) and kind.is_at(path):
                    path.resolve().unlink()
