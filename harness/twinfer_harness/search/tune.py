"""Searches for each step's fastest schedule, and trusts it only after a check.

A trial runs the whole model with one candidate for every shape of work. Several processes
compile trials at once, and take turns on the device.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection

import twinfer
from twinfer.api.compiled import CompiledModel
from twinfer.compiler.pipeline import make_plan, optimize
from twinfer.errors import DeviceError, ExecutionError, UnsupportedError
from twinfer_accel.backend import OpenCLBackend
from twinfer_accel.devices.tuning_files import Schedules
from twinfer_accel.kernels.generate import generate
from twinfer_accel.tuning.search import Schedule, Search
from twinfer_accel.tuning.timing import step_times
from twinfer_harness.isolation import Checker, Job
from twinfer_harness.results.findings import Finding
from twinfer_harness.results.result import Result
from twinfer_harness.system.children import Child
from twinfer_harness.verdict import Verdict

_TIMING_SECONDS = 0.1
_CHECKS = 4
"""After this many checks that fail, nothing is stored."""

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Winners:
    schedules: Schedules
    """The winners that passed the check."""
    findings: list[Finding]
    """Of all checks, so also about the candidates that were dropped."""
    verdict: Verdict
    """Of the last check."""


class Tuner:
    def __init__(self, job: Job) -> None:
        self._job, backend = job, OpenCLBackend(job.device)
        self.device = backend.device
        if self.device.target.is_cpu:
            raise UnsupportedError(
                f"{backend.device_name} is a CPU, whose tiles follow from its registers and "
                "caches. Only a GPU has schedules to tune"
            )
        optimized = optimize(job.network, [backend], options=job.options_on([backend]))
        self.searches: dict[str, Search] = {}
        self._keys: dict[int, str] = {}
        """By position in the plan."""
        plan = make_plan(optimized, twinfer.ConstantMemoryStrategy(), builds=False)
        groups = {position: step.group for position, step in enumerate(plan.steps) if step.group}
        for position, group in groups.items():
            for kernel, _ in generate(group, self.device.target):
                if choice := kernel.choice:
                    self._keys[position] = choice.key
                    if choice.key not in self.searches:
                        self.searches[choice.key] = Search(choice.chosen, choice.ranked())

    def measure(self, trials: int, jobs: int, progress: Progress = lambda done, of: None) -> None:
        """Time trials, the present schedules first. One that fails loses its candidates."""
        plans = (self._next(widely=number < trials / 2) for number in range(trials))
        done = itertools.count(1)
        self._run(filter(None, plans), min(jobs, trials), lambda: progress(next(done), trials))
        # The first trial may have failed, and the gains are measured against it.
        untimed = {key: s.present for key, s in self.searches.items() if s.present not in s.seconds}
        self._run(filter(None, [untimed]), 1, lambda: None)

    def _run(self, trials: Iterator[Schedules], jobs: int, on_trial: Callable[[], None]) -> None:
        """Run `trials` in batches, each of which is drawn once the one before is measured."""
        with ExitStack() as stack:
            children: list[Child] = []
            while batch := list(itertools.islice(trials, jobs)):
                while len(children) < len(batch):
                    children.append(stack.enter_context(Child()))
                for child, schedules in zip(children, batch):
                    child.start(_try, self._job, schedules)
                for child in children[: len(batch)]:
                    try:
                        child.receive()  # It has compiled its trial.
                        child.send("your turn")
                        self._record(child.receive())
                    except (DeviceError, ExecutionError):
                        # Its device may be lost, so the next batch gets a new child.
                        child.close()
                        children.remove(child)
                    on_trial()

    def verify(self, progress: Progress = lambda done, of: None) -> Winners:
        """Check the model with the winners. One that fails gives way to the next fastest."""
        job, findings = self._job, []
        with Checker() as checker:
            for _ in range(_CHECKS):
                winners = {key: best for key, s in self.searches.items() if (best := s.best)}
                tuned = partial(_using, job.device, winners)
                result = checker.run(replace(job, context=tuned), progress)
                findings += result.findings
                if result.verdict is not Verdict.DISAGREE:
                    return Winners(self._judged(winners, result), findings, result.verdict)
                first = next(x for x in result.findings if x.verdict is Verdict.DISAGREE)
                if (key := self._keys.get(first.step, "")) not in winners:
                    break
                self.searches[key].strike(winners[key])
        return Winners({}, findings, Verdict.DISAGREE)

    def seconds(self, schedules: Schedules) -> float:
        """Of all steps that were measured, with these in place of their present schedules."""
        searches = [(key, self.searches[key]) for key in self._keys.values()]
        return sum(s.seconds.get(schedules.get(key, s.present), 0) for key, s in searches)

    def _judged(self, winners: Schedules, result: Result) -> Schedules:
        """An inconclusive check vouches only for the steps before its first finding."""
        if result.verdict is Verdict.AGREE:
            return winners
        first = min((finding.step for finding in result.findings), default=0)
        doubtful = {key for position, key in self._keys.items() if position >= first}
        return {key: schedule for key, schedule in winners.items() if key not in doubtful}

    def _next(self, widely: bool) -> Schedules:
        return {key: x for key, search in self.searches.items() if (x := search.take(widely))}

    def _record(self, times: Mapping[tuple[str, Schedule], float]) -> None:
        for (key, schedule), seconds in times.items():
            self.searches[key].record(schedule, seconds)


@contextmanager
def _using(device: str | None, schedules: Schedules) -> Iterator[OpenCLBackend]:
    backend = OpenCLBackend(device)
    before = backend.device.target
    backend.device.target = replace(before, tuned={**before.tuned, **schedules})
    try:
        yield backend
    finally:
        backend.device.target = before


def _try(parent: Connection, job: Job, schedules: Schedules) -> dict[tuple[str, Schedule], float]:
    """Compile a trial, wait for its turn on the device, and time each of its schedules."""
    assert job.inputs is not None
    # Trial programs would push the user's out of the cache.
    os.environ["TWINFER_CACHE_MB"] = "0"
    with _using(job.device, schedules) as backend:
        model = CompiledModel(job.network, [backend], job.options_on([backend]))
        parent.send("compiled")
        parent.recv()
        times = step_times(backend.device, model, job.inputs, _TIMING_SECONDS)
    found = defaultdict(list)
    for _, seconds, choice, floor in times:
        if choice:
            found[choice.key, tuple(choice.chosen)].append(max(seconds - floor, 0))
    return {trial: sum(seconds) / len(seconds) for trial, seconds in found.items()}
