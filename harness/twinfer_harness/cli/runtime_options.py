"""The options that choose another runtime, and the case that it gets."""

import enum
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from twinfer.errors import ArgumentError, UnsupportedError
from twinfer.graph.types import Array
from twinfer.importers.shapes import OpenDimensionError
from twinfer_harness.cli import options
from twinfer_harness.inputs.language.calls import drawn_prompt
from twinfer_harness.isolation import Checker
from twinfer_harness.results.arithmetic import SPELLING, arithmetic_named
from twinfer_harness.runtimes.base import ONNX, Runtime
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.driver import Driver
from twinfer_harness.runtimes.files import open_file
from twinfer_harness.runtimes.files.base import ModelFile
from twinfer_harness.runtimes.registry import is_runtime, runtime_named, runtime_names
from twinfer_harness.search.runtimes.trials import Examiner


class Rounding(enum.StrEnum):
    EXACT = "exact"
    ANY = "any"


BackendOption = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        help="opencl, reference or another installed backend; repeat it to say where the layers "
        "run that a partial backend refuses. Or another runtime: onnxruntime, litert, openvino, "
        "command or MODULE:FUNCTION.",
        show_default="opencl",
    ),
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="KEY=VALUE", help="A setting of another runtime."),
]
ArithmeticOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"How the backend computes: {SPELLING}.",
        show_default="what it reports, else the model's types",
    ),
]
RoundingOption = Annotated[
    Rounding | None,
    typer.Option(
        help="any lets another runtime round a quantised result in its own way.",
        show_default="by the runtime",
    ),
]


@dataclass(frozen=True)
class Choice:
    """Another runtime, and how it is to be judged."""

    runtime: Runtime
    arithmetic: str | None
    rounding: Rounding | None

    def examiner(self, checker: Checker) -> Examiner:
        any_rounding = None if self.rounding is None else self.rounding is Rounding.ANY
        return Examiner(Driver(checker), self.runtime, self.arithmetic, any_rounding)

    @property
    def flags(self) -> list[str]:
        flags = self.runtime.flags
        if self.arithmetic:
            flags += ["--arithmetic", self.arithmetic]
        if self.rounding:
            flags += ["--rounding", self.rounding]
        return flags


def chosen_runtime(
    backends: Sequence[str],
    device: str | None,
    precision: str,
    settings: Sequence[str] | None,
    arithmetic: str | None = None,
    rounding: Rounding | None = None,
) -> Choice | None:
    """None if `backends` are written against twinfer's own classes."""
    if arithmetic is not None:
        arithmetic_named(arithmetic)
    if not any(map(is_runtime, backends)):
        if settings or rounding:
            raise ArgumentError(
                f"--option and --rounding are for {', '.join(runtime_names())} or a function, "
                f"and not for the backend {backends[0]}"
            )
        return None
    if backends[1:]:
        raise ArgumentError("another runtime runs the whole model, so give --backend only once")
    if precision != options.Precision.FLOAT32:
        raise ArgumentError(
            f"--precision is for twinfer's own backends; set {backends[0]}'s with --option, and "
            "declare it with --arithmetic"
        )
    runtime = runtime_named(backends[0], parse_settings(settings), device)
    runtime.require_installed()
    return Choice(runtime, arithmetic, rounding)


def parse_settings(specs: Sequence[str] | None) -> dict[str, str]:
    settings: dict[str, str] = {}
    for spec in specs or ():
        key, sign, value = spec.partition("=")
        if not (key and sign):
            raise ArgumentError(f"--option takes KEY=VALUE, not {spec!r}")
        if settings.setdefault(key, value) != value:
            raise ArgumentError(f"--option gives {key!r} two values")
    return settings


def case_for(
    model: str,
    shape: Sequence[str] | None,
    files: Sequence[str] | None,
    seed: int,
    image: Sequence[str] | None,
    signature: str | None,
) -> Case:
    if model.startswith("fuzz:"):
        from twinfer_harness.search.fuzz.generator import seed_of
        from twinfer_harness.search.runtimes.fuzz.generator import onnx_case

        options.refuse_with_fuzzed(model, shape, files, image, signature)
        return onnx_case(seed_of(model))
    file = open_file(model, signature)
    try:
        _, inputs = options.model_and_inputs(model, shape, files, seed, image, signature)
    except OpenDimensionError:
        prompt = None if shape or files else drawn_prompt(model, signature, seed)
        if prompt is None:
            raise
        inputs = dict(prompt)
    except UnsupportedError as error:
        if not error.refused_results or file.suffix != ONNX:
            raise
        inputs = _inputs_alone(file, shape, files, seed, image)
    return Case(file, inputs)


def _inputs_alone(
    file: ModelFile,
    shape: Sequence[str] | None,
    files: Sequence[str] | None,
    seed: int,
    image: Sequence[str] | None,
) -> dict[str, Array]:
    """For a model with custom operators, from a model that has its inputs and no node."""
    with tempfile.TemporaryDirectory(prefix="twinfer-") as folder:
        path = Path(folder, "inputs.onnx")
        file.cut(file.inputs, file.inputs, {}, {}, fixes_shapes=False).save(path)
        return options.model_and_inputs(str(path), shape, files, seed, image)[1]
