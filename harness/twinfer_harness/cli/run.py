"""`twinfer run`."""

from pathlib import Path
from typing import Annotated

import typer

import twinfer
from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import progress, table
from twinfer_harness.files import require_writable, write_arrays


def run(
    model: options.ModelArgument,
    input_file: options.InputOption = None,
    output: Annotated[Path | None, typer.Option(help="The .npz file for the outputs.")] = None,
    backend: options.BackendOption = "opencl",
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
) -> None:
    """Run a model once."""
    require_writable(output, model, input_file)
    with progress(f"Running {model}"):
        network, inputs = options.model_and_inputs(model, shape, input_file, seed)
        results = twinfer.load(network, backend, device, precision=precision).run(inputs)
    if output:
        write_arrays(output, results)
    rows = (
        (
            name,
            x.dtype,
            list(x.shape),
            *(f"{end():.6g}" if x.size else "" for end in (x.min, x.max)),
        )
        for name, x in results.items()
    )
    table(("output", "type", "shape", "min", "max"), rows, range(3, 5))
