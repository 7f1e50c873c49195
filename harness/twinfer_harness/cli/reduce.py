"""`twinfer reduce`."""

import itertools
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from twinfer.errors import ArgumentError, UnsupportedError
from twinfer_harness.cli import options, runtime_options
from twinfer_harness.cli.outputs import require_destinations
from twinfer_harness.cli.terminal import Exit, progress, say
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import STEP_SECONDS, Checker, InProcess, Job
from twinfer_harness.runtimes.case import Case
from twinfer_harness.search.reduce.script import ARRAYS_SUFFIX, write_test
from twinfer_harness.search.reduce.search import Reducer
from twinfer_harness.search.runtimes.check import inquire
from twinfer_harness.search.runtimes.opinions import STANDARD, standard_opinion
from twinfer_harness.search.runtimes.reduce.script import report_paths, write_report
from twinfer_harness.search.runtimes.reduce.search import FileReducer
from twinfer_harness.system.destinations import NPZ, REDUCED_TEST, STDOUT, FileKind
from twinfer_harness.verdict import Verdict


def reduce(
    model: options.ModelArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            help="The pytest file to write, or for another runtime the model.",
            show_default="a new test_reduced*.py, or reduced*.onnx",
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Start no attempt after this long.")
    ] = 120.0,
    backend: runtime_options.BackendOption = None,
    settings: runtime_options.SettingsOption = None,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    input_files: options.InputOption = None,
    image: options.ImageOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    arithmetic: runtime_options.ArithmeticOption = None,
    rounding: runtime_options.RoundingOption = None,
    timeout: options.TimeoutOption = STEP_SECONDS,
    in_process: options.InProcessOption = False,
) -> None:
    """Shrink a failing model's nodes and shapes, and write what is left as a test."""
    backends = options.backend_names(backend)
    choice = runtime_options.chosen_runtime(
        backends, device, precision, settings, arithmetic, rounding
    )
    if choice:
        case = runtime_options.case_for(model, shape, input_files, seed, image, signature)
        output = _model_path(output, case.file.suffix)
        _require_own(output, report_paths(output), model, input_files)
        with InProcess() if in_process else Checker(timeout) as checker:
            _reduce_file(model, case, choice, checker, output, seconds)
    output = output or _unused_path("test_reduced", ".py")
    if output == STDOUT or not output.name:
        raise ArgumentError(f"--output is a file for pytest to run, which {output} is not")
    paths = {REDUCED_TEST: output, NPZ: output.with_suffix(ARRAYS_SUFFIX)}
    _require_own(output, paths, model, input_files)
    template = Job(
        trivial_network(), backends, device, None, seed, precision, arithmetic=arithmetic
    )
    with InProcess() if in_process else Checker(timeout) as checker:
        with progress(f"Checking {model}"):
            job = options.job_for(template, checker, model, shape, input_files, image, signature)
            reducer = Reducer(job, checker.run)
        if reducer.verdict is not Verdict.DISAGREE:
            _end_without_fault(reducer.verdict, model, backends)
        ending = _search(model, reducer, seconds)
    written = write_test(output, reducer.case, job, reducer.symptom)
    _end_with_fault(reducer, ending, written, ["pytest", str(output)])


def _reduce_file(
    model: str,
    case: Case,
    choice: runtime_options.Choice,
    checker: Checker,
    output: Path,
    seconds: float,
) -> NoReturn:
    if case.network is None:
        raise UnsupportedError(f"{model} has operators that twinfer lacks, so it cannot be reduced")
    examiner = choice.examiner(checker)
    with progress(f"Checking {model}"):
        inquiry = inquire(examiner, case)
    if inquiry.evidence.verdict is not Verdict.DISAGREE:
        _end_without_fault(inquiry.evidence.verdict, model, [choice.runtime.name])
    if not inquiry.takes_parts:
        raise UnsupportedError(f"{model} disagrees, but cannot be reduced: {inquiry.notes[-1]}")
    reducer = FileReducer(examiner, inquiry)
    ending = _search(model, reducer, seconds)
    written = write_report(output, reducer.smallest, choice.runtime)
    third = standard_opinion(examiner, reducer.smallest.case)
    if third and third.verdict is not Verdict.INCONCLUSIVE:
        stance = "confirms" if third.verdict is Verdict.AGREE else "does not give"
        ending += f"; {STANDARD.name} {stance} the expected outputs"
    _end_with_fault(reducer, ending, written, ["python", str(written[-1])])


def _end_without_fault(verdict: Verdict, model: str, backends: Sequence[str]) -> NoReturn:
    say(f"{verdict.value}: {model} on {' and '.join(backends)} shows no fault; nothing to reduce")
    raise typer.Exit(Exit[verdict.name])


def _end_with_fault(
    reducer: Reducer | FileReducer, ending: str, written: Sequence[Path], again: Sequence[str]
) -> NoReturn:
    say(f"Reduced to {reducer.case} ({ending})", "bold")
    say(f"  fault:  {reducer.symptom}")
    say(f"  wrote:  {' and '.join(map(str, written))}")
    say(f"  again:  {shlex.join(again)}")
    raise typer.Exit(Exit.DISAGREE)


def _require_own(
    output: Path, paths: Mapping[FileKind, Path], model: str, inputs: Sequence[str] | None
) -> None:
    """A file beside `output` is replaced only together with an earlier reduced case."""
    require_destinations(paths, [model], inputs)
    is_earlier_case = output.is_file() and output.stat().st_size
    for path in () if is_earlier_case else paths.values():
        if path != output and path.exists():
            raise ArgumentError(f"cannot write {path}: it exists; remove it or name another file")


def _model_path(output: Path | None, suffix: str) -> Path:
    if output and output.suffix != suffix:
        raise ArgumentError(f"--output is the reduced model, so its name must end in {suffix}")
    return output or _unused_path("reduced", suffix)


def _unused_path(stem: str, suffix: str) -> Path:
    paths = (Path(f"{stem}_{n}{suffix}" if n > 1 else stem + suffix) for n in itertools.count(1))
    return next(path for path in paths if not any(Path().glob(f"{path.stem}.*")))


def _search(model: str, reducer: Reducer | FileReducer, seconds: float) -> str:
    """How it ended. An interrupt keeps the smallest case so far."""
    say(f"disagree: {model}, {reducer.case}", "bold red")
    say(f"  fault:  {reducer.symptom}")
    start = time.monotonic()
    with progress("Reducing") as update:

        def on_attempt(has_shrunk: bool) -> None:
            if has_shrunk:
                say(f"  attempt {reducer.attempts}: {reducer.case}", stderr=True)
            update(int(time.monotonic() - start), int(seconds) + 1)

        try:
            is_done = reducer.reduce(seconds, on_attempt)
            why = "" if is_done else "; out of time, so more --seconds may shrink it further"
        except KeyboardInterrupt:
            why = "; interrupted"
    return f"{reducer.attempts} attempts in {time.monotonic() - start:.0f} s{why}"
