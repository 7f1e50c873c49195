"""`twinfer run`."""

from pathlib import Path
from typing import Annotated

import typer

import twinfer
from twinfer.graph.types import Array
from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import destinations, progress, table
from twinfer_harness.system.files import write_arrays


def run(
    model: options.ModelArgument,
    input_files: options.InputOption = None,
    image: options.ImageOption = None,
    output: Annotated[
        Path | None, typer.Option(help="The .npz file for the outputs, or -.")
    ] = None,
    backend: options.BackendOption = "opencl",
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For the CPU device.", show_default="all cores")
    ] = None,
) -> None:
    """Run a model once."""
    with destinations(output, sources=[model, *options.paths_of(input_files)]):
        with progress(f"Running {model}"):
            network, inputs = options.model_and_inputs(model, shape, input_files, seed, image)
            loaded = twinfer.load(network, backend, device, precision=precision, threads=threads)
            results = loaded.run(inputs)
        if output:
            write_arrays(output, results)
        rows = ((name, x.dtype, list(x.shape), *_ends(x)) for name, x in results.items())
        table(("output", "type", "shape", "min", "max"), rows, range(3, 5))


def _ends(array: Array) -> list[str]:
    return [f"{end():.6g}" if array.size else "" for end in (array.min, array.max)]
