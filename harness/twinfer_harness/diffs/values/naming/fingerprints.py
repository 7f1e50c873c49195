"""Finds the replica whose error is most like a runtime's, and whether chance could make it so."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from twinfer.graph import ops
from twinfer.graph.types import Array
from twinfer_harness.diffs.values.naming import likeness
from twinfer_harness.diffs.values.pieces import Piece
from twinfer_harness.diffs.values.sampling.ensemble import scaling_reader
from twinfer_harness.diffs.values.sampling.machines import Machine, nearest, truncated
from twinfer_harness.diffs.values.sampling.replicas import (
    Habit,
    exact_decisions,
    is_depthwise,
    replica,
)
from twinfer_harness.diffs.values.sampling.verdict import Trial
from twinfer_harness.results.arithmetic import SINGLE, Arithmetic

BITS_OF_PROOF = 12
"""A mark is one that chance would leave less than once in two to the power of this."""

_LOOKS = {8: 1.0, 24: 4.0, 48: BITS_OF_PROOF}
"""How many decoys have run at each look at the evidence, and the bits that are worth more."""
_LEAST_CONTAINED = 0.4
"""A runtime with a replica's habit has all of its errors, but for those that tipping has parted."""
_DEPTHS = (6, 0, 12, math.inf)
"""Tipped roundings part a replica's tensors from the runtime's, sooner or later."""
_WIDE = 32
"""A convolution of so many channels is worth running on tensor cores."""
_MOST_SPARED = 4
_SURPLUS = 1.2
"""So many times the error of a replica's tensors is more than a runtime like it has."""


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
        self._exact = first.exact
        errors = [error for trial in trials for error in trial.spread.errors]
        self._evened = likeness.Evening(errors, first.spread.least_variance)
        self._error = self._evened(first.got - first.exact)
        self._samples = [self._evened(error) for error in errors]
        self._freedom = likeness.freedom(self._error, self._samples)
        self._replicas: dict[Match, Array] = {}

    def likest(self, candidates: Sequence[Arithmetic]) -> Match:
        """The best replica under any of `candidates`, which go from the finest to the coarsest."""
        best, *others = map(self._likest_under, candidates)
        for match in others:
            if self._is_better(match, best):
                best = match
        return best

    def is_proof(self, match: Match) -> bool:
        """Whether the error is more like the replica's than chance allows.

        A decoy has the replica's habit, but rounds to other numbers. A fault is no more like the
        replica than like a decoy, whatever its form.
        """
        if self._score(match) <= 0:
            return False
        decoys: list[Array] = []
        for count, least in _LOOKS.items():
            for number in range(len(decoys), count):
                habit = replace(match.habit, stretch=Machine.numbered(number).stretch)
                decoys.append(self._run(match.arithmetic, habit))
            mark = self._replica(match)
            bits = likeness.bits_against_chance(self._error, mark, decoys, self._samples)
            if not least < bits < BITS_OF_PROOF:
                break
        return bits >= BITS_OF_PROOF

    def _likest_under(self, arithmetic: Arithmetic) -> Match:
        """Changes one trait at a time, for as long as that helps."""
        best, before = Match(arithmetic, Habit(depth=_DEPTHS[0])), None
        while best != before:
            before = best
            for ways in _traits(self._piece, arithmetic):
                rivals = [Match(arithmetic, replace(best.habit, **way)) for way in ways]
                best = max([best, *rivals], key=self._score)
        plainest = Match(arithmetic, Habit(depth=math.inf))
        return max(best, plainest, key=self._score)

    def _score(self, match: Match) -> float:
        """The replica's likeness, less 1 if the error does not contain it."""
        pair = likeness.products([self._error, self._replica(match)], self._samples)
        is_contained = pair[0, 1] > _LEAST_CONTAINED * pair[1, 1]
        return likeness.cosine(pair) if is_contained else likeness.cosine(pair) - 1

    def _is_better(self, coarser: Match, finer: Match) -> bool:
        """Both are tracked equally far, since a deep layer may leave the same mark in either."""
        if min(self._score(coarser), self._score(finer)) <= 0:
            return self._score(coarser) > 0
        depth = max(coarser.habit.depth, _DEPTHS[0])
        marks = [self._replica(match.to_depth(depth)) for match in (coarser, finer)]
        lead = likeness.lead(likeness.products([self._error, *marks], self._samples), self._freedom)
        return lead > 1 or self._has_surplus(finer)

    def _has_surplus(self, match: Match) -> bool:
        """Whether the match's weights leave more of the error than all its tensors could give."""
        weights, thorough = (self._replica(match.to_depth(depth)) for depth in (0, math.inf))
        rests = [self._error - weights, thorough - weights]
        observed, expected = np.diag(likeness.products(rests, self._samples))
        # The logarithm of such a ratio of lengths has a variance of one over the freedom.
        chance = math.exp(3 / math.sqrt(self._freedom))
        return bool(observed > (_SURPLUS * chance) ** 2 * expected)

    def _replica(self, match: Match) -> Array:
        if match not in self._replicas:
            self._replicas[match] = self._run(*match)
        return self._replicas[match]

    def _run(self, arithmetic: Arithmetic, habit: Habit) -> Array:
        return self._evened(replica(self._piece, self._known, arithmetic, habit) - self._exact)


def _traits(piece: Piece, arithmetic: Arithmetic) -> Iterator[list[dict[str, Any]]]:
    """For each thing that runtimes do differently, the fields of a habit for each way to do it."""
    network = piece.network
    filters = [node for node in piece.nodes if isinstance(node.op, ops.Filter)]
    readers = (scaling_reader(network, node) for node in filters)
    if any(reader and isinstance(reader.op, ops.BatchNorm) for reader in readers):
        yield [{"folds": False}, {"folds": True}]
    if arithmetic.stores == SINGLE:
        widths = (network.types[x.inputs[1]].shape[1] for x in filters if not is_depthwise(x))
        narrow = len(list(itertools.takewhile(lambda width: width < _WIDE, widths)))
        dense = [{"rounds_thin": False, "spared": n} for n in range(min(narrow, _MOST_SPARED) + 1)]
        yield [{"rounds_thin": True, "spared": 0}, *dense]
        yield [{"rounding": nearest}, {"rounding": truncated}]
    else:
        every = sum(map(is_depthwise, filters))
        yield [{"rounds_inputs": False}, {"rounds_inputs": True}]
        yield [{"fused": min(count, every)} for count in (0, 1, 2, every)]
    yield [{"depth": depth} for depth in _DEPTHS]
