"""Finds the nodes that make a runtime fail, without losing the fault.

Asking for an inner tensor can undo a fusion, and a fault with it. So a run with more outputs
counts only if it is wrong in the way that the production run is. Otherwise parts of the model run
as models of their own, and every part that is kept has been seen to fail.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.graph.types import Array
from twinfer.importers.wiring import SourceNode
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.driver import same_bits
from twinfer_harness.search.runtimes.trials import Examiner, Trial
from twinfer_harness.verdict import Verdict

ONLY_WHOLE = "the runtime seems to run only the whole model, so the fault has no place"

_LACKS_OUTPUTS = ("gave", "wrote")
_HUGE = 1e40
_LONGEST_FUSION = 16
"""A part with more nodes than this says less than one wrong tensor among right ones."""
_SIDE_BRANCHES = 4
"""How many runs go into dropping the nodes that merely feed a failing part."""


@dataclass(frozen=True)
class Placement:
    evidence: Trial
    """The trial whose findings name the fewest nodes."""
    piece: Trial | None = None
    """The fewest nodes that fail as a model of their own."""
    note: str = ""


def place(examiner: Examiner, failed: Trial) -> Placement:
    case = failed.case
    if len(case.steps) <= 1:
        return Placement(failed, failed)
    if not case.has_pieces:
        return Placement(failed)
    if failed.run.failure or not case.inner_tensors:
        return _by_parts(examiner, failed, "")
    opened = examiner.trial(case.exposing(case.inner_tensors))
    if opened.run.ending in _LACKS_OUTPUTS and not _runs_a_part(examiner, case):
        return Placement(failed, note=ONLY_WHOLE)
    if opened.run.failure:
        return _by_parts(examiner, failed, "")
    has_same_bits = same_bits(failed.run.outputs, opened.run.outputs)
    if has_same_bits and opened.verdict is Verdict.AGREE:
        note = "the outputs alone look wrong, but each node agrees in a run with the same outputs"
        return Placement(opened, note=note)
    if not (has_same_bits or is_wrong_alike(failed, opened, case.values)):
        note = "the fault goes away if inner tensors are asked for, so it lies in a fusion"
        return _by_parts(examiner, failed, note)
    if opened.verdict is not Verdict.DISAGREE:
        return _by_parts(examiner, failed, "")
    blamed = [node for node in case.steps if node.name in opened.fault.nodes]
    alone = examiner.trial(case.piece(blamed)) if blamed else None
    if alone and alone.fails_like(opened):
        return Placement(opened, alone)
    parts = _by_parts(examiner, failed, "")
    if parts.piece and len(parts.piece.case.steps) <= _LONGEST_FUSION:
        return parts
    return Placement(opened, parts.piece, "these nodes fail in the model, but not on their own")


def _runs_a_part(examiner: Examiner, case: Case) -> bool:
    """Otherwise its own model's outputs would be taken for those of each part."""
    return examiner.trial(case.piece(case.steps[:1])).verdict is Verdict.AGREE


def is_wrong_alike(failed: Trial, other: Trial, expected: Mapping[str, Array]) -> bool:
    """Whether the other run's result is much nearer to the wrong one than to the right one."""
    name = failed.fault.tensor
    arrays = other.run.outputs, failed.run.outputs, expected
    got, wrong, right = (each.get(name, np.empty(0)) for each in arrays)
    if not got.shape == wrong.shape == right.shape:
        return got.shape == wrong.shape
    return 2 * _distance(got, wrong) <= _distance(got, right)


@np.errstate(all="ignore")
def _distance(a: Array, b: Array) -> float:
    """Euclidean, where NaN and infinity count as very large numbers."""
    first, second = (
        np.nan_to_num(x.astype(np.float64), nan=2 * _HUGE, posinf=_HUGE, neginf=-_HUGE)
        for x in (a, b)
    )
    return float(np.sqrt(np.square(first - second).sum()))


def _by_parts(examiner: Examiner, failed: Trial, note: str) -> Placement:
    search = _Search(examiner, failed)
    search.end_early()
    search.keep_ancestors()
    search.start_late()
    search.drop_side_branches()
    if search.smallest is failed:
        return Placement(failed, failed, "no smaller part of the model fails on its own")
    return Placement(search.smallest, search.smallest, note)


class _Search:
    """`steps` shrinks, and `smallest` is always a failed trial of them."""

    def __init__(self, examiner: Examiner, failed: Trial) -> None:
        self._examiner, self._failed = examiner, failed
        self._case: Case = failed.case
        self.steps: Sequence[SourceNode] = failed.case.steps
        self.smallest = failed

    def end_early(self) -> None:
        steps = self.steps
        bisect(0, len(steps), lambda count: self._keep_if_failing(steps[:count]))

    def keep_ancestors(self) -> None:
        if tensor := self.smallest.fault.tensor:
            needed = {node.outputs for node in self._case.file.needed((), [tensor])}
            ancestors = [node for node in self.steps if node.outputs in needed]
            if 0 < len(ancestors) < len(self.steps):
                self._keep_if_failing(ancestors)

    def start_late(self) -> None:
        """A fusion is short, so this doubles a count from the end before it bisects."""
        steps, passing, count = self.steps, 0, 1
        while count < len(steps) and not self._keep_if_failing(steps[-count:]):
            passing, count = count, 2 * count
        bisect(passing, len(self.steps), lambda count: self._keep_if_failing(steps[-count:]))

    def drop_side_branches(self) -> None:
        needed = [self.steps[0], self.steps[-1]]
        for _ in range(_SIDE_BRANCHES):
            made = {name for node in self.steps for name in node.outputs if name}
            sides = (x for x in self.steps if x not in needed and made.isdisjoint(x.inputs))
            if (side := next(sides, None)) is None:
                return
            if not self._keep_if_failing([node for node in self.steps if node is not side]):
                needed.append(side)

    def _keep_if_failing(self, steps: Sequence[SourceNode]) -> bool:
        trial = self._examiner.trial(self._case.piece(steps))
        if not trial.fails_like(self._failed):
            return False
        # With its first nodes cut off, a pattern may match another fusion that has another fault.
        is_comparable = (
            self.smallest.fault.tensor in trial.run.outputs and steps[-1] is self.steps[-1]
        )
        if is_comparable and not is_wrong_alike(self.smallest, trial, self._case.values):
            return False
        self.steps, self.smallest = steps, trial
        return True


def bisect(passing: int, failing: int, fails: Callable[[int], bool]) -> None:
    """Closes in on the least number that fails. `fails` keeps what it finds."""
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if fails(middle):
            failing = middle
        else:
            passing = middle
