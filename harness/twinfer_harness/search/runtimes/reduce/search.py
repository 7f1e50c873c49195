"""Tries smaller and smaller models, and keeps each that still fails."""

import hashlib
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from twinfer.errors import DeviceError, TwinferError
from twinfer_harness.runtimes.case import Case
from twinfer_harness.runtimes.files.onnx_file import OnnxModel
from twinfer_harness.search.runtimes.check import Inquiry
from twinfer_harness.search.runtimes.placing import bisect
from twinfer_harness.search.runtimes.reduce.axes import Editor, Extent
from twinfer_harness.search.runtimes.trials import Examiner, Trial
from twinfer_harness.system.text import NAMES_SHOWN, first_few

_CLEAR_FAULT = 10
"""A fault may fade while the case shrinks, but not to less than this many times its bound."""
_SHORTEST = (1, 2, 3)
"""Tried before any bisection, since most faults need next to nothing of an axis."""


class _OutOfTimeError(Exception):
    pass


class FileReducer:
    """`smallest` is always a trial that failed."""

    def __init__(self, examiner: Examiner, inquiry: Inquiry) -> None:
        self._examiner = examiner
        self.smallest = inquiry.piece or inquiry.evidence
        self.attempts = 0
        self._least_ratio = min(_worst_ratio(self.smallest) / 2, _CLEAR_FAULT)
        self._tried: set[bytes] = set()
        self._deadline = 0.0
        self._on_attempt: Callable[[bool], None] = lambda has_shrunk: None

    @property
    def case(self) -> str:
        """What is left, in words."""
        case = self.smallest.case
        count, largest = len(case.steps), max((x.size for x in case.inputs.values()), default=0)
        kinds = first_few([node.kind for node in case.steps], NAMES_SHOWN)
        nodes = "1 node" if count == 1 else f"{count} nodes"
        return f"{nodes} ({kinds}), largest input {largest:,}"

    @property
    def symptom(self) -> str:
        return self.smallest.fault.description

    def reduce(self, seconds: float, on_attempt: Callable[[bool], None]) -> bool:
        """Whether it ended in time."""
        self._deadline, self._on_attempt = time.monotonic() + seconds, on_attempt
        if not self.smallest.case.has_pieces:
            return True
        try:
            while self._drop_nodes() or self._shorten_axes() or self._simplify():
                pass
        except _OutOfTimeError:
            return False
        return True

    def _drop_nodes(self) -> bool:
        return any(map(self._keep_if_failing, self._with_fewer_nodes()))

    def _with_fewer_nodes(self) -> Iterator[Case]:
        case, tensor = self.smallest.case, self.smallest.fault.tensor
        steps = case.steps
        if len(case.file.outputs) > 1:
            for name in [tensor] if tensor in case.file.outputs else case.file.outputs:
                needed = case.file.needed(case.inputs, [name])
                yield case.piece([node for node in steps if node in needed], [name])
        count = len(steps) // 2
        while count:
            for start in range(0, len(steps), count):
                yield case.piece([*steps[:start], *steps[start + count :]])
            count //= 2

    def _editor(self) -> Editor | None:
        case = self.smallest.case
        return Editor(case.file.proto, case.inputs) if isinstance(case.file, OnnxModel) else None

    def _shorten_axes(self) -> bool:
        editor = self._editor()
        return editor is not None and any(self._shorten(editor, *tie) for tie in editor.ties())

    def _shorten(self, editor: Editor, length: int, tied: Collection[Extent]) -> bool:
        before = self.smallest
        shortened = partial(editor.shortened, tied, length)
        shortest = [new for new in _SHORTEST if new < length]
        if not any(self._keep_if_failing(shortened(new)) for new in shortest):
            bisect(shortest[-1], length, lambda new: self._keep_if_failing(shortened(new)))
        return self.smallest is not before

    def _simplify(self) -> bool:
        editor = self._editor()
        return editor is not None and any(map(self._keep_if_failing, editor.simplifications()))

    def _keep_if_failing(self, case: Case) -> bool:
        if time.monotonic() > self._deadline:
            raise _OutOfTimeError
        if (fingerprint := _fingerprint(case)) in self._tried:
            return False
        self._tried.add(fingerprint)
        try:
            if not (case.types and case.steps):
                return False
            trial = self._examiner.trial(case.fixed())
        except DeviceError:
            raise
        except TwinferError:  # The edit made the model invalid.
            return False
        self.attempts += 1
        is_kept = trial.fails_like(self.smallest) and _worst_ratio(trial) >= self._least_ratio
        if is_kept:
            self.smallest = trial
        self._on_attempt(is_kept)
        return is_kept


def _worst_ratio(trial: Trial) -> float:
    """An integer that is off by one may be mere rounding, though its bound is zero."""
    got = trial.run.outputs.get(trial.fault.tensor)
    is_comparable = trial.fault.worst and trial.case.has_pieces
    if got is not None and got.dtype.kind in "iu" and is_comparable:
        errors = got.astype(np.float64) - trial.case.values[trial.fault.tensor]
        return 1 if np.abs(errors).max() <= 1 else np.inf
    return max((judgement.worst_ratio for judgement in trial.result.judgements), default=0)


def _fingerprint(case: Case) -> bytes:
    digest = hashlib.sha256(case.file.content())
    for x in case.inputs.values():
        digest.update(x.tobytes())
    return digest.digest()
