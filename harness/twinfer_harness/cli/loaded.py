"""Makes a check cover what `twinfer.load` makes of the model too."""

from collections.abc import Callable
from dataclasses import replace

from twinfer.importers.shapes import OpenDimensionError
from twinfer_harness.diffs.loaded.origins import Origin
from twinfer_harness.diffs.loaded.sequences import Script
from twinfer_harness.inputs.language.calls import drawn_prompt
from twinfer_harness.inputs.lengths import padded_case
from twinfer_harness.isolation import Job


def job_with_origin(
    template: Job,
    read_job: Callable[[], Job],
    model: str,
    signature: str | None,
    follows_lengths: bool,
    has_settings: bool,
) -> Job:
    """A decoder that is given no shapes and no inputs follows its lengths from a drawn prompt."""
    try:
        job = read_job()
        first = job.inputs if follows_lengths else None
    except OpenDimensionError:
        job, first = (
            template,
            None if has_settings else drawn_prompt(model, signature, template.seed),
        )
        if first is None:
            raise
    if first is None:
        return job if model.startswith("fuzz:") else replace(job, origin=Origin(model, signature))
    network, inputs = padded_case(model, first, signature)
    return replace(
        job, network=network, inputs=inputs, origin=Origin(model, signature, Script(first))
    )
