"""`twinfer run`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import twinfer
from twinfer.errors import ArgumentError
from twinfer.graph.small_types import as_held
from twinfer.graph.types import Array
from twinfer_harness.cli import options
from twinfer_harness.cli.outputs import destinations
from twinfer_harness.cli.terminal import progress, table
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.inputs.noise import noise
from twinfer_harness.system.destinations import NPY, NPZ
from twinfer_harness.system.files import write_array, write_arrays
from twinfer_harness.system.text import listed

_OTHER_FORMATS = (".bin", ".raw", ".pb", ".csv", ".txt", ".json", ".png", ".jpg", ".jpeg")
"""A .npz file under such a name would mislead whatever reads it."""


def run(
    model: options.ModelArgument,
    input_files: options.InputOption = None,
    image: options.ImageOption = None,
    output: Annotated[
        Path | None, typer.Option(help="A .npz file for the outputs, a .npy for only one, or -.")
    ] = None,
    backend: options.BackendOption = None,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    threads: Annotated[
        int | None, typer.Option(min=1, help="For the CPU device.", show_default="all cores")
    ] = None,
) -> None:
    """Run a model once."""
    suffix = output.suffix.lower() if output else ""
    if suffix in _OTHER_FORMATS:
        raise ArgumentError(
            f"--output writes a .npz or a .npy file, and {output} is named {suffix}"
        )
    kind = NPY if suffix == ".npy" else NPZ
    with destinations({kind: output}, [model], input_files):
        with progress(f"Running {model}"):
            network, inputs = options.model_and_inputs(
                model, shape, input_files, seed, image, signature, noise
            )
            if kind is NPY and len(network.model_outputs) != 1:
                outputs = listed(network.model_outputs)
                raise ArgumentError(f"a .npy holds one array, not {outputs}; name a .npz file")
            backends = [twinfer.backend(x, device, threads) for x in options.backend_names(backend)]
            if network.signature.assumptions:  # The backend may find other values for them.
                shapes = {name: x.shape for name, x in inputs.items()}
                loaded = twinfer.load(model, backends, None, shapes, precision, signature=signature)
            else:
                loaded = twinfer.load(network, backends, precision=precision)
            if input_files or model.startswith("fuzz:"):
                results = loaded.run(inputs)
            else:
                results = _finite(loaded, inputs) or loaded.run(generate_inputs(network, seed))
        results = {name: as_held(x) for name, x in results.items()}  # NumPy's files have no others.
        if output and kind is NPY:
            write_array(output, *results.values())
        elif output:
            write_arrays(output, results)
        options.say_what_runs(network, loaded.compiled.plan, backends)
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
