"""`python -m twinfer_harness.conformance` runs ONNX's node tests."""

from twinfer_harness.system.interrupts import quiet_interrupts

if __name__ == "__main__":
    # The imports below are slow, so they too must happen within this. The command exits.
    with quiet_interrupts():
        import typer

        from twinfer_harness.conformance import node_tests
        from twinfer_harness.system.strict_command import StrictCommand

        app = typer.Typer(add_completion=False)
        app.command(cls=StrictCommand)(node_tests.main)
        app()
