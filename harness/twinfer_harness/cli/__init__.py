"""The `twinfer` command. Nothing slow is imported before Ctrl-C is taken care of."""

import sys

from twinfer_harness.cli.earlier_reports import remove_earlier_reports
from twinfer_harness.system.interrupts import quiet_interrupts


def main() -> None:
    with quiet_interrupts():
        remove_earlier_reports(sys.argv[1:])
        from twinfer_harness.cli.app import dispatch

        dispatch()
