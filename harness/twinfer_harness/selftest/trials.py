"""Chooses where each fault goes, and holds the checker's finding against the truth."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache

from twinfer.errors import TwinferError
from twinfer_harness.diffs.loaded.origins import Origin
from twinfer_harness.diffs.loaded.sequences import Script
from twinfer_harness.inputs.lengths import padded_case
from twinfer_harness.isolation import Checker, Job, in_parallel
from twinfer_harness.results.result import Result, StepRecord
from twinfer_harness.selftest.faults import FAULTS
from twinfer_harness.selftest.networks import NETWORKS
from twinfer_harness.selftest.planting import Devices, Effect, Fault, PlantingError
from twinfer_harness.selftest.sites import Site, sites_of
from twinfer_harness.selftest.witness import Testimony, check_and_witness
from twinfer_harness.verdict import Verdict

TOLERANCES = (1e-3, 1e-5)
"""Each serves `numpy.allclose` as both rtol and atol."""
PLACES = 4

_HANG_SECONDS = 4.0
_EMULATED_NETWORKS = ("mobile", "attention", "residual")
"""That device compiles each kernel on its own, so every network costs it seconds."""
_DECODER = "language"


class FalseAlarmError(TwinferError):
    """The checker does not pass a network in which nothing was planted."""


@dataclass(frozen=True)
class Subject:
    """One network on one device."""

    name: str
    device: str | None
    seed: int

    def __str__(self) -> str:
        return f"{self.name} on {self.device}" if self.device else self.name

    @property
    def job(self) -> Job:
        if self.name == _DECODER:
            return _generating(self.device, self.seed)
        return Job(NETWORKS[self.name](self.seed), device=self.device, seed=self.seed)


def _generating(device: str | None, seed: int) -> Job:
    """Two tokens after a cache, which one network serves."""
    from twinfer_harness.inputs.language import decoders  # onnx takes long to import.

    model, held = decoders.decoder("pytorch", four_bit=True), 5 + seed % 100
    first = decoders.tokens(held, 1) | decoders.cache(held)
    network, inputs = padded_case(model, first)
    origin = Origin(model, script=Script(first, counts=[1], crosses=False))
    return Job(network, device=device, inputs=inputs, seed=seed, origin=origin)


@cache
def _sites(subject: Subject) -> list[Site]:
    return sites_of(subject.job.network, subject.device)


@dataclass(frozen=True)
class Trial:
    """One fault at one step. It pickles, and plants the fault wherever it is unpickled."""

    fault: str
    subject: Subject
    position: int

    def planted(self) -> AbstractContextManager[None]:
        return FAULTS[self.fault].planted(_sites(self.subject)[self.position])


@dataclass(frozen=True)
class TrialResult:
    trial: Trial
    planted_in: StepRecord
    has_effect: bool
    verdict: Verdict
    named: StepRecord | None
    """The step of the first finding."""
    message: str
    fails_allclose: tuple[bool, ...]
    """For each of `TOLERANCES`. A run that gives no outputs fails."""

    @property
    def is_caught(self) -> bool:
        return self.verdict is Verdict.DISAGREE

    @property
    def is_named(self) -> bool:
        """By what the step stores, since a fault may move a step or change its operators."""
        named, planted = self.named, self.planted_in
        is_same = named and (named.kind, named.tensors) == (planted.kind, planted.tensors)
        return self.is_caught and bool(is_same)


def choose_trials(
    faults: Iterable[Fault], device: str | None, seed: int, places: int = PLACES
) -> list[Trial]:
    """Up to `places` steps for each fault, taken from the networks in turn."""
    trials = []
    for fault in faults:
        chance = random.Random(f"{seed} {fault.name}")
        subjects = _subjects(fault, device, seed)
        chance.shuffle(subjects)
        hands = []
        for subject in subjects:
            hand = [
                Trial(fault.name, subject, s.position) for s in _sites(subject) if fault.suits(s)
            ]
            hands.append(chance.sample(hand, len(hand)))
        dealt = [trial for turn in itertools.zip_longest(*hands) for trial in turn if trial]
        if not dealt:
            raise PlantingError(f"no step of any network suits the fault {fault.name}")
        trials += dealt[:places]
    return trials


def _subjects(fault: Fault, device: str | None, seed: int) -> list[Subject]:
    subjects, decoder = [], [_DECODER] if fault.needs_a_decoder else []
    if Devices.CHOSEN in fault.devices:
        subjects += [Subject(name, device, seed) for name in decoder or NETWORKS]
    if Devices.EMULATED in fault.devices:
        subjects += [Subject(name, "emulated", seed) for name in decoder or _EMULATED_NETWORKS]
    return list(dict.fromkeys(subjects))


def run_trials(trials: Sequence[Trial], jobs: int = 1) -> Iterator[TrialResult]:
    """The results as they come, after a clean run of each network has agreed."""
    subjects = dict.fromkeys(trial.subject for trial in trials)
    clean = dict(in_parallel(lambda checker, x: (x, _clean_run(checker, x)), subjects, jobs))
    return in_parallel(lambda checker, x: _run(checker, x, *clean[x.subject]), trials, jobs)


def _clean_run(checker: Checker, subject: Subject) -> tuple[Result, Testimony]:
    (result, first), (_, second) = (check_and_witness(checker, subject.job) for _ in range(2))
    what = f"with no fault, the network {subject.name!r} on {result.device}"
    if result.verdict is not Verdict.AGREE:
        why = "".join(f": {finding.message}" for finding in result.findings[:1])
        raise FalseAlarmError(f"{what} does not agree{why}")
    if first.differs_from(second) or not first.outputs:
        raise FalseAlarmError(f"{what} does not give the same bits twice")
    return result, first


def _run(checker: Checker, trial: Trial, sound: Result, clean: Testimony) -> TrialResult:
    job, effect = replace(trial.subject.job, context=trial.planted), FAULTS[trial.fault].effect
    if effect in (Effect.CRASH, Effect.HANG):
        with Checker(_HANG_SECONDS) if effect is Effect.HANG else Checker() as doomed:
            result = doomed.run(job)
        has_effect, fails = True, (True,) * len(TOLERANCES)
    else:
        result, seen = check_and_witness(checker, job)
        has_effect = effect is Effect.CERTAIN or seen.differs_from(clean)
        fails = tuple(not seen.is_close_to(clean, tolerance) for tolerance in TOLERANCES)
    first = next(iter(result.findings), None)
    named, message = (result.plan.steps[first.step], first.message) if first else (None, "")
    planted_in = sound.plan.steps[trial.position]
    return TrialResult(trial, planted_in, has_effect, result.verdict, named, message, fails)
