"""`twinfer tune`."""

from typing import Annotated

import typer

from twinfer.errors import ArgumentError, DeviceError
from twinfer_harness.cli import options
from twinfer_harness.cli.outputs import require_destinations
from twinfer_harness.cli.terminal import Exit, progress, say
from twinfer_harness.isolation import Job
from twinfer_harness.system.destinations import SELF_CHECKED
from twinfer_harness.system.files import write_text


def tune(
    model: options.ModelArgument,
    device: options.DeviceOption = None,
    shape: options.ShapeOption = None,
    signature: options.SignatureOption = None,
    seed: options.SeedOption = 0,
    precision: options.PrecisionOption = options.Precision.FLOAT32,
    trials: Annotated[int, typer.Option(min=1, help="Schedules to try for each shape.")] = 32,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Processes that compile at once.", show_default="cores, up to 8"),
    ] = None,
) -> None:
    """Find the fastest schedule of each of a model's kernels on a GPU, check it and keep it."""
    from twinfer_accel.devices import tuning_files
    from twinfer_accel.devices.builders import builders
    from twinfer_harness.search.tune import Tuner

    if (folder := tuning_files.folder()) is None:
        raise ArgumentError("TWINFER_TUNING is 'off', so there is nowhere to keep the results")
    network, inputs = options.model_and_inputs(model, shape, None, seed, signature=signature)
    tuner = Tuner(Job(network, device=device, inputs=inputs, precision=precision))
    if not tuner.searches:
        say(f"{model} has no convolution or matrix product to tune")
        return
    entry = tuner.device.entry
    path = folder / tuning_files.file_name(entry)
    folder.mkdir(parents=True, exist_ok=True)
    require_destinations({SELF_CHECKED: path}, [model])
    with progress(f"Timing {len(tuner.searches)} shapes") as update:
        tuner.measure(trials, jobs or builders(), update)
    if not any(search.best for search in tuner.searches.values()):
        raise DeviceError(f"every trial failed on {entry.name}; `twinfer check` may tell why")
    with progress("Checking the winners") as update:
        winners = tuner.verify(update)
    for finding in winners.findings:
        say(f"not trusted at {finding.tensor}: {finding.description}", "yellow")
    if not winners.schedules:
        say("No schedule passed the check, so nothing was stored", "bold red")
        raise typer.Exit(Exit[winners.verdict.name])
    schedules = tuning_files.to_extend(path, entry) | dict(winners.schedules)
    write_text(path, tuning_files.as_text(entry, schedules))
    before, after = tuner.seconds({}), tuner.seconds(winners.schedules)
    times = f"from {before * 1e3:.3f} to {after * 1e3:.3f} ms"
    say(f"Tuned {len(winners.schedules)} shapes on {entry.name}, {times}", "bold")
    say(f"Stored in {path}")
