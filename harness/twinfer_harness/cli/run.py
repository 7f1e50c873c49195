"""`twinfer run`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import twinfer
from twinfer.graph.types import Array
from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import destinations, progress, table
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.inputs.noise import noise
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
            network, inputs = options.model_and_inputs(
                model, shape, input_files, seed, image, noise
            )
            loaded = twinfer.load(network, backend, device, precision=precision, threads=threads)
            if input_files or model.startswith("fuzz:"):
                results = loaded.run(inputs)
            else:
                results = _finite(loaded, inputs) or loaded.run(generate_inputs(network, seed))
        if output:
            write_arrays(output, results)
        rows = ((name, x.dtype, list(x.shape), *_ends(x)) for name, x in results.items())
        table(("output", "type", "shape", "min", "max"), rows, range(3, 5))


def _finite(model: twinfer.Model, inputs: dict[str, Array]) -> dict[str, Array] | None:
    """The outputs, if the run succeeds and they are finite.

    Most models take plain noise, which spares them the slow reference's search for better inputs.
    """
    try:
        results = model.run(inputs)
    except twinfer.ExecutionError:
        return None
    return results if all(np.isfinite(x).all() for x in results.values()) else None


def _ends(array: Array) -> list[str]:
    return [f"{end():.6g}" if array.size else "" for end in (array.min, array.max)]
