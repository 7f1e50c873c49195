"""The rates of a self-test, and its misses in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from twinfer_harness.results.result import StepRecord
from twinfer_harness.selftest.faults import FAULTS
from twinfer_harness.selftest.trials import TOLERANCES, Outcome

CATCH_TARGET, NAMING_TARGET = 0.98, 0.95

HEADER = (
    *("family", "kinds", "faults", "caught", "right step"),
    *(f"allclose {tolerance:.0e}" for tolerance in TOLERANCES),
)


@dataclass(frozen=True)
class Score:
    """Every rate is over the faults that had an effect."""

    outcomes: Sequence[Outcome]

    @property
    def counted(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.has_effect]

    @property
    def passes(self) -> bool:
        counted = self.counted
        return (
            bool(counted)
            and sum(outcome.is_caught for outcome in counted) / len(counted) >= CATCH_TARGET
            and sum(outcome.is_named for outcome in counted) / len(counted) >= NAMING_TARGET
        )

    def rows(self) -> Iterator[tuple[object, ...]]:
        """Under `HEADER`: one for each family, and one for all."""
        families: dict[str, list[Outcome]] = {}
        for outcome in self.counted:
            families.setdefault(FAULTS[outcome.trial.fault].family, []).append(outcome)
        for family, outcomes in (families | {"all": self.counted}).items():
            columns = zip(*((o.is_caught, o.is_named, *o.fails_allclose) for o in outcomes))
            rates = (f"{sum(column)} ({sum(column) / len(column):.1%})" for column in columns)
            yield family, len({outcome.trial.fault for outcome in outcomes}), len(outcomes), *rates

    def remarks(self) -> Iterator[str]:
        """A line for each fault that was missed, was laid at another step or had no effect."""
        for outcome in self.outcomes:
            trial = outcome.trial
            what = f"{trial.fault} in {trial.subject} at {_step(outcome.planted_in)}"
            if not outcome.has_effect:
                yield f"no effect: {what}"
            elif not outcome.is_caught:
                yield f"missed: {what}; the verdict was {outcome.verdict.name.lower()}"
            elif outcome.named and not outcome.is_named:
                yield f"wrong step: {what}; named {_step(outcome.named)}: {outcome.message}"


def _step(step: StepRecord) -> str:
    return f"{step.label} {step.tensors[0]!r}"
