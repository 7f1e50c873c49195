"""Checks a backend on one fuzzed case after another, in several processes."""

import enum
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from twinfer.errors import TwinferError, UnsupportedError
from twinfer_harness.inputs.sketch import trivial_network
from twinfer_harness.isolation import STEP_SECONDS, Checker, Job
from twinfer_harness.results.coverage import Coverage
from twinfer_harness.results.result import Result
from twinfer_harness.search.fuzz.accepted import fuzz_job
from twinfer_harness.search.symptom import Symptom, disagreements


class Fate(enum.Enum):
    AGREE = "agree"
    DISAGREE = "disagree"
    INCONCLUSIVE = "inconclusive"
    REFUSED = "refused"


@dataclass(frozen=True)
class Outcome:
    seed: int
    nodes: int
    fate: Fate
    symptom: Symptom | None = None
    coverage: Coverage = field(default_factory=Coverage)


@dataclass
class Tally:
    outcomes: list[Outcome] = field(default_factory=list)

    def count(self, fate: Fate) -> int:
        return sum(outcome.fate is fate for outcome in self.outcomes)

    def groups(self, fate: Fate) -> list[list[Outcome]]:
        """Those of one signature together: the commonest group first, its smallest case first."""
        merged: dict[object, list[Outcome]] = {}
        for outcome in sorted(self.outcomes, key=lambda outcome: (outcome.nodes, outcome.seed)):
            if outcome.fate is fate and outcome.symptom:
                merged.setdefault(outcome.symptom.signature, []).append(outcome)
        return sorted(merged.values(), key=len, reverse=True)


def run_case(checker: Checker, template: Job, seed: int) -> Outcome:
    nodes = 0
    try:
        job = checker.call(fuzz_job, template, seed)
        network, nodes = job.network, len(job.network.nodes)
        result = checker.run(job)
    except TwinferError as error:
        fate = Fate.REFUSED if isinstance(error, UnsupportedError) else Fate.DISAGREE
        return Outcome(seed, nodes, fate, Symptom.of_error(error))
    if faults := disagreements(result, network):
        fate = Fate.INCONCLUSIVE if faults[0].is_overflow else Fate.DISAGREE
        return Outcome(seed, nodes, fate, faults[0], result.coverage)
    doubt = Symptom.of_finding(result.findings[0], network) if result.findings else None
    return Outcome(seed, nodes, Fate[result.verdict.name], doubt, result.coverage)


def campaign(
    template: Job, seeds: Iterable[int], jobs: int = 1, step_seconds: float = STEP_SECONDS
) -> Iterator[Outcome]:
    """The outcomes as they come. Each case takes the place of the network in `template`.

    An unusable backend or device raises its error. Any later error is a failure of its case.
    """
    waiting, lock, stopped = iter(seeds), threading.Lock(), threading.Event()
    done: queue.SimpleQueue[Outcome | Exception | None] = queue.SimpleQueue()

    def next_seed() -> int | None:
        with lock:
            return None if stopped.is_set() else next(waiting, None)

    def work() -> None:
        try:
            with Checker(step_seconds) as checker:
                require_usable(template, checker.run)
                for seed in iter(next_seed, None):
                    done.put(run_case(checker, template, seed))
        except Exception as error:
            done.put(error)
        done.put(None)

    for _ in range(jobs):
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in range(jobs):
            for outcome in iter(done.get, None):
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
    finally:
        stopped.set()


def require_usable(job: Job, run: Callable[[Job], Result]) -> None:
    """Raise if the job's backend or device fails whatever the network."""
    with suppress(UnsupportedError):
        run(replace(job, network=trivial_network(), inputs=None))
