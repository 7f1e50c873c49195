"""The list of commands. Each is the function of its own name in the module of that name."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from twinfer.errors import ArgumentError, TwinferError
from twinfer_harness.cli.terminal import complain, say
from twinfer_harness.system.host import too_large
from twinfer_harness.system.strict_command import StrictCommand

COMMANDS = (
    "devices",
    "run",
    "check",
    "compare",
    "fuzz",
    "reduce",
    "selftest",
    "plan",
    "bench",
    "tune",
)


def dispatch() -> None:
    """Run the command that the arguments name. No other is imported."""
    app = typer.Typer(
        epilog="Exit status: 0 agree, 1 disagree, 2 bad or unsupported input, 3 no usable device, "
        "4 inconclusive.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback()(_twinfer)
    named = [name for name in sys.argv[1:2] if name in COMMANDS]
    for name in named or COMMANDS:
        module = importlib.import_module(f"twinfer_harness.cli.{name}")
        app.command(cls=StrictCommand)(getattr(module, name))
    try:
        app(prog_name="twinfer")
    except TwinferError as error:
        sys.exit(complain(error))
    except MemoryError as error:
        sys.exit(complain(too_large(error)))
    except OSError as error:  # Python's own status for it would mean a disagreement.
        sys.exit(complain(ArgumentError(str(error))))


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        say(f"twinfer {importlib.metadata.version('twinfer')}")
        raise typer.Exit


def _twinfer(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run neural networks on OpenCL, and tell rounding from bugs."""
