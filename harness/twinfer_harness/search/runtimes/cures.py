"""Tries a runtime's own switches on a fault."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from twinfer.errors import ArgumentError, DeviceError
from twinfer_harness.runtimes.base import Runtime
from twinfer_harness.search.runtimes.trials import Examiner, Trial
from twinfer_harness.verdict import Verdict


def find_cures(examiner: Examiner, failed: Trial) -> dict[str, Runtime]:
    """Each setting under which the case agrees, by its name. The most specific come first."""
    return working(examiner, failed, dict(_variants(examiner, failed)))


def optimiser_cures(examiner: Examiner, failed: Trial) -> list[str]:
    """Only those that turn a single optimiser off."""
    return list(working(examiner, failed, dict(_optimisers(examiner, failed))))


def working(
    examiner: Examiner, failed: Trial, variants: Mapping[str, Runtime]
) -> dict[str, Runtime]:
    """Those of `variants` under which the case agrees."""
    cures, trials = {}, [failed]
    for name, variant in variants.items():
        try:
            trials.append(examiner.on(variant).trial(failed.case, earlier=trials))
        except (ArgumentError, DeviceError):  # This version or device has no such switch.
            continue
        if trials[-1].verdict is Verdict.AGREE:
            cures[name] = variant
    return cures


def _variants(examiner: Examiner, failed: Trial) -> Iterator[tuple[str, Runtime]]:
    runtime = examiner.runtime
    for key in runtime.options:
        others = {other: value for other, value in runtime.options.items() if other != key}
        yield f"without {key}", replace(runtime, options=others)
    yield from _optimisers(examiner, failed)
    yield from _switched(runtime, runtime.switches())


def _optimisers(examiner: Examiner, failed: Trial) -> Iterator[tuple[str, Runtime]]:
    with failed.case.request(examiner.runtime) as request:
        switches = examiner.driver.finer_switches(examiner.runtime, request)
    return _switched(examiner.runtime, switches)


def _switched(
    runtime: Runtime, switches: Iterable[Mapping[str, str]]
) -> Iterator[tuple[str, Runtime]]:
    for switch in switches:
        if (variant := runtime.with_options(switch)) != runtime:
            yield " ".join(f"{key}={value}" for key, value in switch.items()), variant
