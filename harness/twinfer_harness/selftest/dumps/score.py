"""The rates of `compare` on final outputs, beside those of `allclose`."""

from collections.abc import Iterator, Sequence

from twinfer_harness.results.arithmetic import ARITHMETICS
from twinfer_harness.selftest.dumps.runs import Run
from twinfer_harness.verdict import Verdict

LARGE, _SMALL = 10, 2
"""In honest errors. Below the second, a run may differ only by rounding in other places."""
CATCH_TARGET = 0.99

HEADER = (
    *("arithmetic", "honest agree", "named", "large caught", "allclose", "given a fit"),
    *(f"{_SMALL} to {LARGE} caught", "allclose"),
)


def rows(runs: Sequence[Run]) -> Iterator[tuple[str, ...]]:
    """Under `HEADER`: one for each arithmetic, and one for all."""
    groups = {name: [run for run in runs if run.arithmetic == name] for name in ARITHMETICS}
    for name, group in (groups | {"all": runs}).items():
        honest, large, small = _honest(group), _large(group), _small(group)
        tolerance = max(run.tolerance for run in honest)
        yield (
            name,
            _rate([run.verdict is Verdict.AGREE for run in honest]),
            _rate([run.fits == run.arithmetic for run in honest if run.arithmetic != "float32"]),
            _rate([_is_caught(run) for run in large]),
            _rate([run.tolerance > tolerance for run in large]),
            _rate([run.fits is not None for run in large]),
            _rate([_is_caught(run) for run in small]),
            _rate([run.tolerance > tolerance for run in small]),
        )


def remarks(runs: Sequence[Run]) -> Iterator[str]:
    for run in _honest(runs):
        if run.verdict is not Verdict.AGREE:
            yield f"{run.verdict.value}: an honest run of {run.what} in {run.arithmetic}"
    for run in _large(runs):
        what = f"{run.what} in {run.arithmetic}, {run.size:.0f} times the honest error"
        if not _is_caught(run):
            yield f"missed: {what}"
        elif run.fits:
            yield f"fits {run.fits}: {what}"


def passes(runs: Sequence[Run]) -> bool:
    caught = [_is_caught(run) for run in _large(runs)]
    if any(map(_is_caught, _honest(runs))) or any(run.fits for run in _large(runs)):
        return False
    return bool(caught) and sum(caught) >= CATCH_TARGET * len(caught)


def _is_caught(run: Run) -> bool:
    return run.verdict is Verdict.DISAGREE


def _honest(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.size is None]


def _large(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.size is not None and not run.size < LARGE]


def _small(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.size is not None and _SMALL <= run.size < LARGE]


def _rate(hits: Sequence[bool]) -> str:
    return f"{sum(hits)} of {len(hits)}" if hits else "-"
