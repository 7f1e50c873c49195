"""Says in plain words how a failing tensor is wrong. Nothing here can change a verdict."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.comparison import error_ratios, outside
from twinfer_harness.diffs.values.diagnosis import arithmetic, contents, saturation
from twinfer_harness.diffs.values.diagnosis.axes import axes_of
from twinfer_harness.diffs.values.diagnosis.failure import Failure
from twinfer_harness.diffs.values.diagnosis.heat import heat_map
from twinfer_harness.diffs.values.diagnosis.regions import region
from twinfer_harness.diffs.values.estimate import Context, Estimate
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.results.judgement import Judgement

_CAUSES = (
    arithmetic.other_rounding,
    contents.unwritten,
    arithmetic.overflow,
    saturation.saturated_pairs,
    contents.shifted,
    contents.transposed,
    contents.scaled_or_offset,
    arithmetic.half_precision,
    arithmetic.off_by_one,
)
"""The first that holds is reported."""


@np.errstate(all="ignore")
def diagnosed(
    judgement: Judgement,
    piece: Piece,
    known: Mapping[str, Array],
    got: Array,
    sampled: Estimate | None = None,
) -> Judgement:
    """`judgement`, which disagrees, with its pattern and heat map.

    `sampled` is what samples allow, if it was they that disagreed.
    """
    estimate = sampled or piece.evaluate(known, Context())
    axes = axes_of(piece.network, piece.target)
    ratios = error_ratios(got, estimate)
    failure = Failure(piece, known, got, estimate, outside(ratios), axes, sampled is not None)
    if failure.wrong.any():
        parts = region(failure), next(filter(None, (cause(failure) for cause in _CAUSES)), "")
    else:
        parts = "", saturation.saturated_pairs(failure) or arithmetic.half_precision(failure)
    heat, heat_axes = heat_map(ratios, axes)
    pattern = "; ".join(filter(None, parts))
    return replace(judgement, pattern=pattern, heat=heat, heat_axes=heat_axes)
