"""The rates of a self-test, and its misses in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from twinfer_harness.results.result import StepRecord
from twinfer_harness.selftest.faults import FAULTS
from twinfer_harness.selftest.trials import TOLERANCES, TrialResult

CATCH_TARGET, NAMING_TARGET = 0.98, 0.95

HEADER = (
    *("family", "kinds", "faults", "caught", "right step"),
    *(f"allclose {tolerance:.0e}" for tolerance in TOLERANCES),
)


@dataclass(frozen=True)
class Score:
    """Every rate is over the faults that had an effect."""

    results: Sequence[TrialResult]

    @property
    def counted(self) -> list[TrialResult]:
        return [result for result in self.results if result.has_effect]

    @property
    def passes(self) -> bool:
        counted = self.counted
        return (
            bool(counted)
            and sum(result.is_caught for result in counted) / len(counted) >= CATCH_TARGET
            and sum(result.is_named for result in counted) / len(counted) >= NAMING_TARGET
        )

    def rows(self) -> Iterator[tuple[object, ...]]:
        """Under `HEADER`: one for each family, and one for all."""
        families: dict[str, list[TrialResult]] = {}
        for result in self.counted:
            families.setdefault(FAULTS[result.trial.fault].family, []).append(result)
        for family, results in (families | {"all": self.counted}).items():
            columns = zip(*((x.is_caught, x.is_named, *x.fails_allclose) for x in results))
            rates = (f"{sum(column)} ({sum(column) / len(column):.1%})" for column in columns)
            yield family, len({result.trial.fault for result in results}), len(results), *rates

    def remarks(self) -> Iterator[str]:
        """A line for each fault that was missed, was laid at another step or had no effect."""
        for result in self.results:
            trial = result.trial
            what = f"{trial.fault} in {trial.subject} at {_step(result.planted_in)}"
            if not result.has_effect:
                yield f"no effect: {what}"
            elif not result.is_caught:
                yield f"missed: {what}; the verdict was {result.verdict.name.lower()}"
            elif result.named and not result.is_named:
                yield f"wrong step: {what}; named {_step(result.named)}: {result.message}"


def _step(step: StepRecord) -> str:
    return f"{step.label} {step.tensors[0]!r}"
