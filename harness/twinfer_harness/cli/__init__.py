"""The `twinfer` command."""

import sys

import typer

from twinfer.errors import TwinferError
from twinfer_harness.cli import bench, check, compare, devices, fuzz, plan, reduce, run, selftest
from twinfer_harness.cli.terminal import complain
from twinfer_harness.isolation import too_large

app = typer.Typer(
    help="Run neural networks on OpenCL, and tell rounding from bugs.",
    epilog="Exit status: 0 agree, 1 disagree, 2 bad or unsupported input, 3 no usable device, "
    "4 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    devices.devices,
    run.run,
    check.check,
    compare.compare,
    fuzz.fuzz,
    reduce.reduce,
    selftest.selftest,
    plan.plan,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="twinfer")
    except TwinferError as error:
        sys.exit(complain(error))
    except MemoryError as error:
        sys.exit(complain(too_large(error)))
