"""Finds out whether a short job is quicker with its helpers or without them.

Between cores that share no cache, handing over a small tensor can take longer than computing it.
Which cores a process has may change, so the other way is tried again, ever more rarely.
"""

_TRIAL_RUNS = 7
_SHORT_SECONDS = 1e-3
"""A longer job keeps its helpers."""
_CLEARLY = 0.9
"""The share of its time with helpers that a job must stay under to go without."""
_FIRST_REST = 64
_LONGEST_REST = {True: 2048, False: 256}
"""With helpers and without. What makes them useless is often a passing load."""


class Headcount:
    """A trial times some runs as things are, and then as many the other way."""

    def __init__(self) -> None:
        self.is_helped = True
        self.untimed_runs = 0
        """How many runs may go by before the next trial. The caller counts them down."""
        self._rest = _FIRST_REST
        self._seconds: dict[bool, list[float]] = {True: [], False: []}

    def note(self, seconds: float) -> None:
        """Take the time of one run of a trial."""
        own, other = self._seconds[self.is_helped], self._seconds[not self.is_helped]
        own.append(seconds)
        if len(own) < _TRIAL_RUNS:
            return
        if other:
            helped, alone = (sorted(self._seconds[x])[_TRIAL_RUNS // 2] for x in (True, False))
            self._end_trial(is_helped=alone > _CLEARLY * helped)
        elif self.is_helped and min(own) > _SHORT_SECONDS:
            self.untimed_runs, self._seconds[True] = _LONGEST_REST[True], []
        else:
            self.is_helped = not self.is_helped

    def _end_trial(self, is_helped: bool) -> None:
        has_changed = is_helped == self.is_helped
        self._rest = _FIRST_REST if has_changed else min(2 * self._rest, _LONGEST_REST[is_helped])
        self.is_helped, self.untimed_runs = is_helped, self._rest
        self._seconds = {True: [], False: []}
