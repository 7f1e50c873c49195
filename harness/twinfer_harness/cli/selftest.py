"""`twinfer selftest`."""

from typing import Annotated

import typer

from twinfer_harness.cli import options
from twinfer_harness.cli.terminal import Exit, complain, progress, say, table


def selftest(
    device: options.DeviceOption = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of weights, inputs and places.")] = 0,
    quick: Annotated[bool, typer.Option("--quick", help="Plant each kind of fault once.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="How many checks run at once.")] = 1,
    outputs: Annotated[
        bool, typer.Option("--outputs", help="Measure `compare` on final outputs instead.")
    ] = False,
) -> None:
    """Plant faults in the OpenCL backend, and count how many `check` catches and locates."""
    if outputs:
        _measure_compare(seed, quick)
        return
    from twinfer_harness.selftest import score, trials
    from twinfer_harness.selftest.faults import FAULTS

    outcomes = []
    try:
        with progress("Planting faults") as update:
            places = 1 if quick else trials.PLACES
            chosen = trials.choose_trials(FAULTS.values(), device, seed, places)
            for outcome in trials.run_trials(chosen, jobs):
                outcomes.append(outcome)
                update(len(outcomes), len(chosen))
    except trials.FalseAlarmError as error:
        complain(error)
        raise typer.Exit(Exit.DISAGREE) from None
    result = score.Score(sorted(outcomes, key=lambda outcome: chosen.index(outcome.trial)))
    networks, idle = {trial.subject.name for trial in chosen}, len(outcomes) - len(result.counted)
    say(
        f"Planted {len(outcomes)} faults of {len(FAULTS)} kinds in {len(networks)} networks. "
        f"{idle} had no effect, and are not counted."
    )
    table(score.HEADER, result.rows(), range(1, len(score.HEADER)))
    say("allclose sees only the final outputs, with rtol = atol; a run that fails counts for it.")
    for remark in result.remarks():
        say(remark)
    targets = f"{score.CATCH_TARGET:.0%} caught, {score.NAMING_TARGET:.0%} at the right step"
    _conclude(result.passes, targets)


def _measure_compare(seed: int, quick: bool) -> None:
    from twinfer_harness.selftest.dumps import runs, score

    with progress("Planting faults") as update:
        judged = list(runs.judged_runs(seed, 1 if quick else runs.PLACES, update))
    table(score.HEADER, score.rows(judged), range(1, len(score.HEADER)))
    say(f"A large fault moves an output, or one channel, by {score.LARGE} times the honest error.")
    say("allclose has the smallest rtol = atol that passes every honest run of its row.")
    for remark in score.remarks(judged):
        say(remark)
    targets = f"no false alarm, {score.CATCH_TARGET:.0%} of large faults caught, none given a fit"
    _conclude(score.passes(judged), targets)


def _conclude(passes: bool, targets: str) -> None:
    if not passes:
        say(f"failed: the targets are {targets}", "bold red")
        raise typer.Exit(Exit.DISAGREE)
    say(f"passed: the targets are {targets}", "bold green")
