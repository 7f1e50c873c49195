"""Finds the replica whose error is most like a runtime's, and whether chance could make it so."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from twinfer.graph.types import Array
from twinfer_harness.diffs.values.naming import habits, likeness
from twinfer_harness.diffs.values.sampling.half_sums import orders
from twinfer_harness.diffs.values.sampling.machines import Machine
from twinfer_harness.diffs.values.sampling.replicas import Habit, exact_decisions, replica
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import Arithmetic

BITS_OF_PROOF = 12
"""Chance leaves a mark less than once in two to the power of this, for each that is tried."""
_BITS_IN_DOUBT = 16
"""The same where the error does not contain the replica's, or has few elements."""
_FEW = 8
"""Among fewer elements, replicas point in all directions, and one is near to any fault."""
_LOOKS = {8: 1 / 12, 24: 1 / 3, 48: 3 / 4, 144: 1.0}
"""How many decoys have run at each look, and the share of those bits that is worth another."""
_LEAST_CONTAINED = 0.4
"""A runtime with a replica's habit has all of its errors, but for those that tipping has parted."""
_CLEARLY = 2
"""In standard errors."""


class Match(NamedTuple):
    arithmetic: Arithmetic
    habit: Habit

    def to_depth(self, depth: float) -> "Match":
        return Match(self.arithmetic, replace(self.habit, depth=depth))


class Fingerprint:
    """The error of a tensor beside those of replicas. Each is flat, and evened out.

    `trials` are of that one tensor, under arithmetics that it agrees with.
    """

    def __init__(self, trials: Sequence[Trial], known: Mapping[str, Array]) -> None:
        first = trials[0]
        # One tipped step can make up a whole error, and a replica may tip it by chance.
        decided = exact_decisions(first.piece, known)
        self._piece, self._known = first.piece.shortened(decided), {**known, **decided}
        self._exact, self._arithmetic = first.exact, first.arithmetic
        errors = [error for trial in trials for error in trial.spread.errors]
        self._evened = likeness.Evening(errors, first.spread.least_variance)
        self._error = self._evened(first.got - first.exact)
        self._samples = [self._evened(error) for error in errors]
        self._replicas: dict[Match, Array] = {}

    def marked(self, candidates: Sequence[Arithmetic]) -> Arithmetic | None:
        """Which of `candidates` has left its mark. They go from the finest to the coarsest."""
        for depth in habits.USUAL_DEPTHS:
            best, *others = (self._likest_under(each, depth) for each in candidates)
            for match in others:
                if self._is_better(match, best):
                    best = match
            if not self._has_promise(best):
                break
            if self._is_proof(best):
                return best.arithmetic
        return None

    def has_half_sums(self) -> bool:
        """Whether the sums of the trials' arithmetic have left a mark of their own."""
        ways = (Habit(depth=math.inf, half_sums=order) for order in orders(self._piece.nodes))
        rivals = (Match(self._arithmetic, habit) for habit in ways)
        best = max(rivals, key=lambda match: likeness.cosine(self._products(match)))
        return self._has_promise(best) and self._is_proof(best)

    def _likest_under(self, arithmetic: Arithmetic, depth: float) -> Match:
        """Changes one trait at a time, for as long as that helps."""
        best, before = Match(arithmetic, Habit(depth=depth)), None
        while best != before:
            before = best
            for trait in habits.traits(self._piece, arithmetic):
                rivals = [Match(arithmetic, habit) for habit in trait(best.habit)]
                best = max([best, *rivals], key=self._score)
        plainest = Match(arithmetic, Habit(depth=math.inf))
        return max(best, plainest, key=self._score)

    def _has_promise(self, match: Match) -> bool:
        """A runtime that rounds in only some layers has only a part of any replica's error."""
        chance = 1 / math.sqrt(likeness.freedom(self._error, self._samples))
        return self._score(match) > 0 or likeness.cosine(self._products(match)) > _CLEARLY * chance

    def _is_proof(self, match: Match) -> bool:
        """Whether the error is more like the replica's than chance allows.

        A decoy has the replica's habit, but rounds to other numbers. A fault is no more like the
        replica than like a decoy, whatever its form.
        """
        is_in_doubt = self._score(match) <= 0 or self._error.size < _FEW
        needed = _BITS_IN_DOUBT if is_in_doubt else BITS_OF_PROOF
        decoys: list[Array] = []
        for count, least in _LOOKS.items():
            for number in range(len(decoys), count):
                habit = replace(match.habit, stretch=Machine.numbered(number).stretch)
                decoys.append(self._pair(Match(match.arithmetic, habit))[1])
            bits = likeness.bits_against_chance(*self._pair(match), decoys, self._samples)
            if not least * needed < bits < needed:
                break
        return bits >= needed

    def _score(self, match: Match) -> float:
        """The replica's likeness, less 1 if the error does not contain it."""
        pair = self._products(match)
        is_contained = pair[0, 1] > _LEAST_CONTAINED * pair[1, 1]
        return likeness.cosine(pair) if is_contained else likeness.cosine(pair) - 1

    def _is_better(self, coarser: Match, finer: Match) -> bool:
        """Both are tracked equally far, since a deep layer may leave the same mark in either."""
        if min(self._score(coarser), self._score(finer)) <= 0:
            return self._score(coarser) > 0
        depth = max(coarser.habit.depth, habits.USUAL_DEPTHS[0])
        marks = [self._replica(match.to_depth(depth)) for match in (coarser, finer)]
        inner = likeness.products([self._error, *marks], self._samples)
        lead = likeness.lead(inner, self._freedom(coarser))
        return lead > _CLEARLY or (lead + self._surplus(finer)) / math.sqrt(2) > _CLEARLY

    def _surplus(self, match: Match) -> float:
        """In standard errors, how much more its weights leave than all its tensors could give."""
        weights, thorough = (self._replica(match.to_depth(depth)) for depth in (0, math.inf))
        rests = [self._error - weights, thorough - weights]
        observed, expected = np.diag(likeness.products(rests, self._samples))
        # The logarithm of such a ratio of lengths has a variance of one over the freedom.
        return float(np.log(observed / expected) / 2 * math.sqrt(self._freedom(match.to_depth(0))))

    def _freedom(self, match: Match) -> float:
        """That of what the replica leaves. Rounded weights give a far smoother error than this."""
        return likeness.freedom(self._error - self._replica(match), self._samples)

    def _products(self, match: Match) -> Array:
        return likeness.products(self._pair(match), self._samples)

    def _pair(self, match: Match) -> tuple[Array, Array]:
        """The error and the replica's. For half sums, less what they have with any other sums."""
        if not match.habit.half_sums:
            return self._error, self._replica(match)
        shared = self._replica(Match(match.arithmetic, Habit(depth=math.inf)))
        return self._error - shared, self._replica(match) - shared

    def _replica(self, match: Match) -> Array:
        if match not in self._replicas:
            y = replica(self._piece, self._known, *match)
            self._replicas[match] = self._evened(y - self._exact)
        return self._replicas[match]
