"""`twinfer fuzz`."""

import itertools
import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from twinfer.errors import ArgumentError
from twinfer_harness.cli import options, runtime_options
from twinfer_harness.cli.terminal import Exit, progress, say
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import STEP_SECONDS, Job
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.runtimes.base import ONNX
from twinfer_harness.search.fuzz.campaign import CaseResult, by_symptom, campaign
from twinfer_harness.system.interrupts import INTERRUPTED
from twinfer_harness.system.text import first_few
from twinfer_harness.verdict import Verdict

_CASES = 100
_SEEDS_SHOWN = 8
_DOUBTS_SHOWN = 3


def fuzz(
    cases: Annotated[
        int | None,
        typer.Option(min=1, help="How many cases, over all shards.", show_default=str(_CASES)),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0.1, help="Start no case after this long.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The first case is fuzz:SEED.")] = 0,
    jobs: Annotated[int, typer.Option(min=1, help="How many cases run at once.")] = 1,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Take every Nth case, starting with the Ith.")
    ] = "1/1",
    backend: runtime_options.BackendOption = None,
    settings: runtime_options.SettingsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    arithmetic: runtime_options.ArithmeticOption = None,
    rounding: runtime_options.RoundingOption = None,
    timeout: options.TimeoutOption = STEP_SECONDS,
) -> None:
    """Check a backend or another runtime on seeded random graphs that are made to break it."""
    index, shards = _parse_shard(shard)
    every = range(seed, seed + (cases or (2**62 if seconds else _CASES)))
    seeds = every[index - 1 :: shards]
    if jobs > 1:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    backends = options.backend_names(backend)
    template = Job(trivial_network(), backends, device, precision=precision, arithmetic=arithmetic)
    choice = runtime_options.chosen_runtime(
        backends, device, precision, settings, arithmetic, rounding
    )
    results, start, is_interrupted = [], time.monotonic(), False
    in_time = _for_seconds(seeds, seconds) if seconds else seeds
    try:
        with progress(f"Fuzzing {backends[0]}") as update:
            for result in _campaign(choice or template, in_time, jobs, timeout):
                results.append(result)
                if result.verdict is Verdict.DISAGREE:
                    say(f"fuzz:{result.seed} fails: {result.symptom}", stderr=True)
                spent = (time.monotonic() - start) / seconds if seconds else 0
                update(int(1000 * max(spent, len(results) / len(seeds))), 1000)
    except KeyboardInterrupt:
        is_interrupted = True
    flags = shlex.join(choice.flags if choice else options.as_flags(template))
    status = _summarise(results, time.monotonic() - start, flags)
    raise typer.Exit(INTERRUPTED if is_interrupted and status is not Exit.DISAGREE else status)


def _campaign(
    subject: Job | runtime_options.Choice, seeds: Iterable[int], jobs: int, timeout: float
) -> Iterator[CaseResult]:
    if not isinstance(subject, runtime_options.Choice):
        return campaign(subject, seeds, jobs, timeout)
    if ONNX not in subject.runtime.formats:
        raise ArgumentError(f"fuzz writes ONNX models, which {subject.runtime.name} does not read")
    from twinfer_harness.search.runtimes.fuzz.campaign import runtime_campaign

    return runtime_campaign(subject.examiner, seeds, jobs, timeout)


def _parse_shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise ArgumentError(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(parts[1]), int(parts[2])


def _for_seconds(seeds: range, seconds: float) -> Iterator[int]:
    """The clock starts with the first case, once the device is ready."""
    deadline = time.monotonic() + seconds
    yield from itertools.takewhile(lambda seed: time.monotonic() < deadline, seeds)


def _summarise(results: list[CaseResult], seconds: float, flags: str) -> Exit:
    """A campaign in which no case agrees has shown nothing, and does not pass."""
    counts = Counter(result.verdict for result in results)
    judged = ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict)
    say(f"{len(results)} cases in {seconds:.0f} s: {judged}, {counts[None]} refused", "bold")
    steps = Coverage.of_all(result.coverage for result in results)
    if steps.on_backend < steps.total:
        say(steps.describe("the backend under test"))
    doubts = by_symptom(results, Verdict.INCONCLUSIVE)
    for group in doubts[:_DOUBTS_SHOWN]:
        _describe("Inconclusive", "yellow", group)
    if rarer := doubts[_DOUBTS_SHOWN:]:
        say(f"Inconclusive in other ways: {_listed([o for group in rarer for o in group])}")
    for group in by_symptom(results, None):
        _describe("Refused", "yellow", group)
    failures = by_symptom(results, Verdict.DISAGREE)
    for number, group in enumerate(failures, 1):
        _describe(f"Failure {number} of {len(failures)}", "bold red", group)
        say(f"  again:  twinfer check fuzz:{group[0].seed} {flags}")
        say(f"  reduce: twinfer reduce fuzz:{group[0].seed} {flags}")
    if failures:
        return Exit.DISAGREE
    return Exit.AGREE if counts[Verdict.AGREE] else Exit.INCONCLUSIVE


def _describe(title: str, style: str, group: list[CaseResult]) -> None:
    say(f"{title}: {group[0].symptom}", style)
    say(f"  cases:  {_listed(group)}")


def _listed(group: list[CaseResult]) -> str:
    return first_few([f"fuzz:{result.seed}" for result in group], _SEEDS_SHOWN, " ")
