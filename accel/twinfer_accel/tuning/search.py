"""Which schedule to measure next: first some that differ widely, then those near the best."""

import math
from collections.abc import Sequence

Schedule = tuple[int, ...]

_APART = 3
"""The first trials differ from each other in this many numbers."""


def _distance(a: Schedule, b: Schedule) -> int:
    return sum(x != y for x, y in zip(a, b))


class Search:
    """For one shape of work. `present` is the schedule that it has now."""

    def __init__(self, present: Schedule, ranked: Sequence[Schedule]) -> None:
        self.present = present
        self.seconds: dict[Schedule, float] = {}
        self._untried = list(dict.fromkeys([present, *ranked]))
        self._taken: list[Schedule] = []

    @property
    def best(self) -> Schedule | None:
        """None until the present schedule has been measured too."""
        if self.present not in self.seconds:
            return None
        timed = [schedule for schedule, seconds in self.seconds.items() if seconds < math.inf]
        return min(timed, key=self.seconds.__getitem__, default=None)

    def take(self, widely: bool) -> Schedule | None:
        """The next to try, unless all were."""
        if not self._untried:
            return None
        best = self.best
        if widely or best is None:
            likely = self._untried[: max(len(self._untried) // 3, 20)]
            taken = max(
                likely, key=lambda s: min([_APART, *(_distance(s, t) for t in self._taken)])
            )
        else:
            # A step further away is worth a place in a list that is a tenth as long.
            taken = min(
                enumerate(self._untried), key=lambda s: (s[0] + 3) * 10 ** _distance(s[1], best)
            )[1]
        self._untried.remove(taken)
        self._taken.append(taken)
        return taken

    def record(self, schedule: Schedule, seconds: float) -> None:
        self.seconds[schedule] = min(seconds, self.seconds.get(schedule, math.inf))

    def strike(self, schedule: Schedule) -> None:
        """It failed, or gave wrong values."""
        self.seconds[schedule] = math.inf
