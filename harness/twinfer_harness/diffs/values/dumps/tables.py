"""Judges a list whose members and order rounding may change, such as a detector's boxes.

Place by place, one tipped member would put all the later ones in doubt. So rows are paired first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Its submodules load when they are first used.

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.sampling.spread import MARGIN
from twinfer_harness.verdict import Verdict

_REACH = 7.0
"""Rows are alike within so many median errors of each column, which is nearly five deviations."""
_LEAST_REACH = 2.0**-30
"""Of a column's peak. It keeps apart the rows of a column that has no errors."""
_LEAST_SURE = 1 / 4
"""With a smaller share of rows that every sample has, passing means nothing."""


@dataclass(frozen=True)
class _Pairing:
    """A table beside the exact one."""

    partners: Array
    """For each row that has one, in their order, the place of the exact row that it is like."""
    extras: Array
    """The other rows."""

    @property
    def disorder(self) -> int:
        """The most places by which a row has moved past others."""
        order = np.argsort(self.partners, kind="stable")
        return int(np.abs(order - np.arange(len(order))).max(initial=0))

    def oddities(self, others: Sequence["_Pairing"]) -> int:
        """Its rows that are repeated or in none of the `others`, and those of theirs it lacks."""
        seen = scipy.spatial.KDTree(np.vstack([other.extras for other in others]))
        strangers = np.count_nonzero(seen.query(self.extras, p=np.inf)[0] > 1)
        repeats = len(self.partners) - len(np.unique(self.partners))
        return int(strangers + repeats + len(np.setdiff1d(_sure(others), self.partners)))


def judge_table(
    got: Array, exact: Array, samples: Sequence[Array], units: Array, arithmetic: str
) -> tuple[Verdict, str] | None:
    """A verdict and its reason, or None if the rows tell no more than their places do.

    `units` has each column's largest relative rounding, which is 0 for integers.
    """
    every = np.vstack([exact, *samples])
    if not (every.size and np.isfinite(every).all() and np.isfinite(got).all()):
        return None
    reach = _reach(exact, every, units)
    tree = scipy.spatial.KDTree(exact / reach)

    def paired(table: Array) -> _Pairing:
        distances, places = tree.query(table / reach, p=np.inf)
        return _Pairing(places[distances <= 1], table[distances > 1] / reach)

    ours, theirs = paired(got), list(map(paired, samples))
    usual = max(x.oddities(theirs[:at] + theirs[at + 1 :]) for at, x in enumerate(theirs))
    if len(_sure(theirs)) < max(_LEAST_SURE * len(exact), MARGIN * usual):
        return None
    odd, disorder = ours.oddities(theirs), max(x.disorder for x in theirs)
    if odd > MARGIN * usual:
        rows = f"{odd:,} of about {len(exact):,} rows"
        return Verdict.DISAGREE, f"{rows} are missing or extra, beyond {arithmetic} rounding"
    if ours.disorder > MARGIN * disorder:
        return Verdict.DISAGREE, f"its rows are out of order, beyond {arithmetic} rounding"
    return (Verdict.AGREE, "") if odd <= usual and ours.disorder <= disorder else None


def _sure(pairings: Sequence[_Pairing]) -> Array:
    """The exact rows that all of them have."""
    each = np.concatenate([np.unique(pairing.partners) for pairing in pairings])
    return np.flatnonzero(np.bincount(each) == len(pairings))


def _reach(exact: Array, every: Array, units: Array) -> Array:
    """For each column, from the distance of the samples' rows to their nearest exact ones."""
    peaks = np.abs(every).max(axis=0)
    peaks[peaks == 0] = 1
    least = np.maximum(2 * units, _LEAST_REACH) * peaks
    if not len(exact):
        return np.asarray(least)
    _, nearest = scipy.spatial.KDTree(exact / peaks).query(every / peaks)
    typical = np.median(np.abs(every - exact[nearest]), axis=0)
    return np.asarray(np.maximum(_REACH * typical, least))
