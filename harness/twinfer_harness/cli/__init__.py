"""The `twinfer` command. Nothing slow is imported before Ctrl-C is taken care of."""

from twinfer_harness.system.interrupts import quiet_interrupts


def main() -> None:
    with quiet_interrupts():
        from twinfer_harness.cli.app import dispatch

        dispatch()
