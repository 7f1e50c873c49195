"""The options that commands share, and the model and inputs that they describe."""

import enum
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from twinfer.compiled import require_input_names
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, Shape
from twinfer.importers import read_model
from twinfer.runtime.bindings import require_array
from twinfer_harness.files import read_arrays
from twinfer_harness.inputs import generate_inputs


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"


_MODEL_HELP = "A .tflite or .onnx file, zoo:mobilenet_v2 or zoo:resnet50."

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
ModelsArgument = Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP)]
BackendOption = Annotated[str, typer.Option(help="opencl, reference or another installed backend.")]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        help="gpu, cpu, emulated, oclgrind, an index or part of a name.",
        show_default="TWINFER_DEVICE, else a GPU, else PoCL",
    ),
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=1,3,48,192", help="The shape of an input with open dimensions."),
]
InputOption = Annotated[
    Path | None,
    typer.Option(
        "--input", help="A .npz file with an array for each input.", show_default="seeded"
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")]
PrecisionOption = Annotated[
    Precision, typer.Option(help="float16 stores a float32 model's tensors as half.")
]


def parse_shapes(specs: Sequence[str] | None) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for spec in specs or ():
        name, _, text = spec.rpartition("=")
        extents = re.split(r"[,x×\s]+", text.strip("()[], ")) if text.strip("()[] ") else []
        if not name or not all(extent.isdecimal() for extent in extents):
            raise ArgumentError(f"--shape takes NAME=1,3,48,192 with whole numbers, not {spec!r}")
        shape = tuple(map(int, extents))
        if shapes.setdefault(name, shape) != shape:
            raise ArgumentError(f"--shape gives {name!r} two shapes")
    return shapes


def model_and_inputs(
    model: str, specs: Sequence[str] | None, path: Path | None, seed: int
) -> tuple[Network, dict[str, Array]]:
    """The arrays of an input file also settle the model's open dimensions."""
    shapes = parse_shapes(specs)
    if model.startswith("fuzz:"):
        from twinfer_harness.fuzz.generator import named_case

        if shapes or path:
            raise ArgumentError(f"{model} brings its own shapes and inputs")
        return named_case(model)
    if path is None:
        network = read_model(model, shapes)
        return network, generate_inputs(network, seed)
    arrays = read_arrays(path)
    try:
        network = read_model(model, {name: x.shape for name, x in arrays.items()} | shapes)
        require_input_names(arrays, network.inputs)
        for name, array in arrays.items():
            require_array(array, network.types[name], f"input {name!r}")
    except (ArgumentError, BindingError) as error:
        raise BindingError(f"{path} does not fit {model}: {error}") from None
    return network, arrays
