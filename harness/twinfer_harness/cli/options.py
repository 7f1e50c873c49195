"""The options that commands share, and the model and inputs that they describe."""

import enum
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import typer

from twinfer.backends.base import Backend
from twinfer.backends.plan import Plan
from twinfer.errors import ArgumentError, BindingError
from twinfer.graph.network import Network
from twinfer.graph.types import Array, Shape
from twinfer_harness.cli.terminal import say
from twinfer_harness.diffs.coverage import coverage, under_test
from twinfer_harness.inputs.fitting import Fitter
from twinfer_harness.inputs.generated import generate_inputs
from twinfer_harness.inputs.images import Picture
from twinfer_harness.inputs.noise import read_on_noise
from twinfer_harness.inputs.reading import Entry, read_entries
from twinfer_harness.inputs.settings import ImageSettings
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.results.coverage import scope_lines


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    TF32 = "tf32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


_DEFAULT_BACKEND = "opencl"
_MODEL_HELP = "A .tflite or .onnx file, zoo:mobilenet_v2 or zoo:resnet50."

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
ModelsArgument = Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP)]
BackendOption = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        help="opencl, reference or another installed backend. Repeat it to say where the layers "
        "run that a partial backend refuses.",
        show_default=_DEFAULT_BACKEND,
    ),
]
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
SignatureOption = Annotated[
    str | None,
    typer.Option(
        metavar="KEY",
        help="Which signature of a TFLite file to run.",
        show_default="serving_default, else the first",
    ),
]
InputOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="[NAME=]PATH",
        help="A .npy, .npz, ONNX .pb or raw file, a folder of them, or an image. Repeat it for "
        "several inputs.",
    ),
]
ImageOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="How an image is read: resize=stretch|crop|pad filter=NAME channels=rgb|bgr "
        "layout=nchw|nhwc range=0,1 mean=R,G,B std=R,G,B",
    ),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The seed of the inputs, without --input.")]
TimeoutOption = Annotated[
    float, typer.Option(min=0.1, help="The seconds after which a step counts as hung.")
]
InProcessOption = Annotated[
    bool, typer.Option("--in-process", help="Use no child process, as for a debugger.")
]
PrecisionOption = Annotated[
    Precision, typer.Option(help="What a float32 model is stored in. tf32 only rounds factors.")
]


def backend_names(given: Sequence[str] | None) -> list[str]:
    names = list(given or [_DEFAULT_BACKEND])
    if len(set(names)) < len(names):
        raise ArgumentError("--backend names the same backend twice")
    return names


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
    model: str,
    shape: Sequence[str] | None,
    files: Sequence[str] | None,
    seed: int,
    image: Sequence[str] | None = None,
    signature: str | None = None,
    draw: Callable[[Network, int], dict[str, Array]] = generate_inputs,
) -> tuple[Network, dict[str, Array]]:
    """Read a model, and its inputs from `files` or else from `draw`.

    The files also settle the model's open dimensions.
    """
    shapes = parse_shapes(shape)
    entries, settings = read_inputs(files, image)
    if model.startswith("fuzz:"):
        from twinfer_harness.search.fuzz.accepted import drawn_case
        from twinfer_harness.search.fuzz.generator import seed_of

        refuse_with_fuzzed(model, shape, files, image, signature)
        return drawn_case(seed_of(model))
    if not files:
        network, drawn = read_on_noise(model, shapes, signature, seed)
        return network, drawn or draw(network, seed)
    with fitting(model, shapes, settings, files, signature) as fitter:
        return fitter.inputs(entries)


def job_for(
    template: Job,
    checker: Checker,
    model: str,
    shape: Sequence[str] | None,
    files: Sequence[str] | None,
    image: Sequence[str] | None,
    signature: str | None,
) -> Job:
    """`template` with the model and its inputs. A fuzzed one depends on what the backends take."""
    if model.startswith("fuzz:"):
        from twinfer_harness.search.fuzz.accepted import fuzz_job
        from twinfer_harness.search.fuzz.generator import seed_of

        refuse_with_fuzzed(model, shape, files, image, signature)
        return checker.call(fuzz_job, template, seed_of(model))
    network, inputs = model_and_inputs(model, shape, files, template.seed, image, signature)
    return replace(template, network=network, inputs=inputs)


def refuse_with_fuzzed(model: str, *given: object) -> None:
    if any(given):
        raise ArgumentError(f"{model} brings its own shapes and inputs")


def read_inputs(
    files: Sequence[str] | None, image: Sequence[str] | None
) -> tuple[list[Entry], ImageSettings]:
    settings = ImageSettings.parse(image or ())
    entries = [entry for spec in files or () for entry in read_entries(spec)]
    if image and not any(isinstance(entry.value, Picture) for entry in entries):
        raise ArgumentError("--image says how to read an image, and no --input is one")
    return entries, settings


@contextmanager
def fitting(
    model: str,
    shapes: Mapping[str, Shape],
    settings: ImageSettings,
    files: Sequence[str],
    signature: str | None = None,
) -> Iterator[Fitter]:
    """Says what was done to images, or which files do not fit."""
    fitter = Fitter(model, shapes, settings, signature)
    try:
        yield fitter
    except (ArgumentError, BindingError) as error:
        subject = f"{' and '.join(files)} {'do' if files[1:] else 'does'}"
        raise BindingError(f"{subject} not fit {model}: {error}") from None
    for note in fitter.notes:
        say(note, stderr=True)


def say_what_runs(network: Network, plan: Plan, backends: Sequence[Backend]) -> None:
    """Say so if it is not the whole file, or not all on one backend."""
    tested = under_test(backends)
    others = [backend.name for backend in backends if backend is not tested]
    for line in scope_lines(network.signature, coverage(plan, tested), tested.name, others):
        say(line)


def as_flags(job: Job) -> list[str]:
    """The words that choose the same backends again."""
    flags = [word for name in job.backends for word in ("--backend", name)]
    if job.device:
        flags += ["--device", job.device]
    if job.precision != Precision.FLOAT32:
        flags += ["--precision", job.precision]
    if job.arithmetic:
        flags += ["--arithmetic", job.arithmetic]
    return flags
