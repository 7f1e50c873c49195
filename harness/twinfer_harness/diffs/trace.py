"""Runs a backend's real plan, and judges each step as it completes."""

import bisect
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinfer.backends.plan import Step, StepKind
from twinfer.errors import (
    DeviceError,
    HalfOverflowError,
    OperandError,
    PlanError,
    StateError,
    TwinferError,
)
from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer.numpy_backend.operators import evaluate_network
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.log import Call
from twinfer_harness.diffs.paths import Path
from twinfer_harness.diffs.states import replay
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.results.arithmetic import Arithmetic
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_MOST_SWEEPS = 1024
"""A plan with more steps has its whole arena compared only after every few."""


class Trace:
    """The value and state diffs of one run of `network`, in the way that `path` stands for.

    `log` has recorded the backends since before load. Without one, states are not judged.
    """

    def __init__(
        self,
        network: Network,
        path: Path,
        inputs: Mapping[str, Array],
        log: list[Call] | None,
        on_step: Callable[[int | None], None],
        arithmetic: Arithmetic,
    ) -> None:
        self._path, self._plan, self._naming = path, path.plan, path.naming
        self.inputs, self._on_step = inputs, on_step
        self._log, self._is_logged = [] if log is None else log, log is not None
        self._network, self._judge = network, ValueJudge(network, inputs, arithmetic)
        self._period = 1 + len(path.plan.steps) // _MOST_SWEEPS
        self._strays: list[Finding] = []
        self._miscomputed: list[int] = []
        """The positions in `findings` of the computed tensors that disagree."""
        self._log_ends: list[int] = []
        """The length of the log after each step seen."""
        self.checksums: dict[str, int] = {}
        """Of the bits of each tensor that the run stored."""
        self.findings: list[Finding] = []
        self.judgements: list[tuple[int, Judgement]] = []
        self.calls: list[tuple[int, Call]] = []
        self.outputs: dict[str, Array] = {}
        self.is_complete = False
        """Whether the run reached its end."""

    def run(self) -> None:
        """Run over poisoned memory. An error that ends the run becomes a finding.

        Inputs that have no result on the reference either are no finding: its error is raised.
        """
        try:
            self._path.arena.poison()
            self._on_step(0)
            self.outputs = self._path.run(self.inputs, self._observe)
            self.is_complete = True
            self._on_step(None)
            self._judge_returned(self.outputs)
            self._replay_states()
            if self._strays and self._period > 1:
                self._blame_stray_writes()
        except DeviceError:
            raise
        except TwinferError as error:
            if not self.is_complete:
                self._replay_states(error)
            position = min(len(self._log_ends), len(self._plan.steps) - 1)
            if isinstance(error, OperandError):
                self._judge_refusal(error, position)
            else:
                self._report(kind_of(error), position, None, str(error))
        self._name_arithmetics()
        self.findings += self._strays

    def _judge_refusal(self, error: OperandError, position: int) -> None:
        """The backend says that the inputs have no result, which the reference must confirm."""
        values = evaluate_network(self._network, dict(self.inputs))
        if not isinstance(error, HalfOverflowError):
            message = f"the backend refuses inputs that have a result on the reference: {error}"
        elif any(finding.verdict is Verdict.DISAGREE for finding in self.findings):
            return  # The step that stored the infinity has been found already.
        elif any(map(_nears_the_end_of_half, values.values())):
            message = str(error)
        else:
            message = "the backend reports a value beyond half's range, but the reference has none"
        self._report(Kind.VALUE, position, None, message)

    def _report(self, kind: Kind, position: int, stored: str | None, message: str) -> None:
        self.findings.append(self._naming.finding(kind, position, stored, message))

    def _observe(self, step: Step, handles: Sequence[TensorHandle]) -> None:
        position, network = len(self._log_ends), self._naming.network
        since = self._log[self._log_ends[-1] if self._log_ends else 0 :]
        is_seen = not self._is_logged or any(call.name == "kernel" for call in since)
        if step.kind is StepKind.KERNEL and not is_seen:
            unseen = self._naming.finding(Kind.STATE, position, None, "no kernel access is logged")
            self.findings.append(replace(unseen, verdict=Verdict.INCONCLUSIVE))
        # All inputs are written before any is seen, so an unread one may be gone by now.
        if step.kind is not StepKind.INPUT or network.readers[step.outputs[0]]:
            # Both kinds of map take turns, so that a run exercises both.
            copies = [copy_of(handle, blocking=position % 2 == 0) for handle in handles]
            self._on_step(None)
            for name, copy in zip(step.outputs, copies):
                self.checksums[name] = checksum(copy)
            stored = list(zip(map(network.derivation, step.outputs), copies))
            declared = self._half_weights(step), self._winograd_sizes(step)
            for judgement in self._judge.step(stored, *declared):
                self._record(position, judgement)
        is_last = self._plan.steps[position + 1].kind is StepKind.OUTPUT
        self._strays += self._stray_writes(position, is_last or position % self._period == 0)
        self._log_ends.append(len(self._log))
        self._on_step(position + 1)

    def _stray_writes(self, position: int, sweeps: bool) -> Iterator[Finding]:
        step = self._plan.steps[position]
        written = [*step.outputs, *step.workspace]
        if position == 0:
            written += self._naming.network.inputs
        for count, victim in self._path.arena.stray_writes(written, position, sweeps):
            where = f", over {self._naming.tensor(victim)!r}" if victim is not None else ""
            message = f"the step wrote {count} bytes outside its outputs{where}"
            yield self._naming.finding(Kind.VALUE, position, None, message)

    def _blame_stray_writes(self) -> None:
        """Watch each step in a new run, since a sweep over several cannot tell which wrote."""
        positions, found = itertools.count(), list[Finding]()
        self._path.arena.poison()
        self._path.run(
            self.inputs,
            lambda step, handles: found.extend(self._stray_writes(next(positions), sweeps=True)),
        )
        earlier = " (or one of the steps just before it did, in that run only)"
        self._strays = found or [replace(x, message=x.message + earlier) for x in self._strays]

    def _half_weights(self, step: Step) -> list[str]:
        rounded = self._path.model.optimized.half_weights
        nodes = (node for node in step.nodes if not rounded.isdisjoint(node.inputs[1:2]))
        return [self._naming.tensor(node.output) for node in nodes]

    def _winograd_sizes(self, step: Step) -> dict[str, int]:
        if step.group is None:
            return {}
        sizes = map(step.group.policy.winograd_size, step.group.components)
        return {self._naming.tensor(n.output): size for n, size in zip(step.nodes, sizes) if size}

    def _record(self, position: int, judgement: Judgement) -> None:
        self.judgements.append((position, judgement))
        if judgement.verdict is not Verdict.AGREE:
            nodes = judgement.nodes or self._plan.steps[position].origin
            details = (judgement.tensor, judgement.reason, judgement.worst, judgement.verdict)
            if judgement.verdict is Verdict.DISAGREE and judgement.nodes:
                self._miscomputed.append(len(self.findings))
            self.findings.append(Finding(Kind.VALUE, position, nodes, *details, judgement.pattern))

    def _name_arithmetics(self) -> None:
        """Give each wrong tensor the arithmetic that fits it, up to the first that none could.

        A tensor in which it left no mark has a second turn, once another has shown the mark.
        """
        established: list[Arithmetic] = []
        wrong = self._miscomputed
        for _ in range(2):
            for at in wrong:
                fit = self._judge.fit(self.findings[at].tensor, established)
                if fit is None:
                    break
                if fit.has_marks:
                    established.append(fit.arithmetic)
                    self.findings[at] = replace(self.findings[at], fits=fit.arithmetic.name)
            wrong = [at for at in wrong if established and not self.findings[at].fits]

    def _judge_returned(self, outputs: Mapping[str, Array]) -> None:
        for name, array in outputs.items():
            self._record(self._path.output_positions[name], self._judge.returned(name, array))

    def _replay_states(self, ended_by: TwinferError | None = None) -> None:
        for backend in self._path.model.optimized.backends:
            backend.log = None
        last = len(self._plan.steps) - 1
        self.calls = [
            (min(bisect.bisect_right(self._log_ends, index), last), call)
            for index, call in enumerate(self._log)
        ]
        for index, message in replay(self._log, is_complete=ended_by is None):
            if ended_by and self._log[index].error:
                message += f": {ended_by}"
            position, call = self.calls[index]
            self._report(Kind.STATE, position, call.label or None, message)


def kind_of(error: TwinferError) -> Kind:
    if isinstance(error, PlanError):
        return Kind.PLAN
    is_state = isinstance(error, StateError) or isinstance(error.__cause__, StateError)
    return Kind.STATE if is_state else Kind.VALUE


def _nears_the_end_of_half(array: Array) -> bool:
    """Whether roundings on the way could carry a value past the largest half."""
    return array.dtype.kind == "f" and bool((abs(array[np.isfinite(array)]) > 2**15).any())


def checksum(array: Array) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


def copy_of(handle: TensorHandle, blocking: bool = True) -> Array:
    """The handle's elements, read through either kind of map."""
    elements = handle.map(blocking)
    copy = np.array(handle.wait() if elements is None else elements)
    handle.unmap()
    return copy
