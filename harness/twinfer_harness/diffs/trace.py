"""Runs a backend's real plan, and judges each step as it completes."""

import bisect
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.backends.plan import Step, StepKind
from twinfer.errors import DeviceError, StateError, TwinferError
from twinfer.graph.types import Array
from twinfer.tensors.handles import TensorHandle
from twinfer.tensors.log import Call
from twinfer_harness.diffs.arena_watch import ArenaWatch
from twinfer_harness.diffs.states import replay
from twinfer_harness.diffs.values import ValueJudge
from twinfer_harness.results.findings import Finding, Kind, Naming
from twinfer_harness.results.judgement import Judgement
from twinfer_harness.verdict import Verdict

_MOST_SWEEPS = 1024
"""A plan with more steps has its whole arena compared only after every few."""


class Trace:
    """The value and state diffs of one model. `log` has recorded its backends since before load."""

    def __init__(
        self,
        model: CompiledModel,
        inputs: Mapping[str, Array],
        log: list[Call],
        on_step: Callable[[int | None], None],
    ) -> None:
        self._model, self._inputs, self._log, self._on_step = model, inputs, log, on_step
        self._naming = Naming(model.plan, model.optimized.network)
        self._judge = ValueJudge(model.network, inputs)
        first_output = len(model.plan.steps) - len(model.outputs)
        self._output_positions = {name: at for at, name in enumerate(model.outputs, first_output)}
        self._period = 1 + len(model.plan.steps) // _MOST_SWEEPS
        self._strays: list[Finding] = []
        self._log_ends: list[int] = []
        """The length of the log after each step seen."""
        self._checksums: dict[str, tuple[int, int]] = {}
        """For each tensor that the traced run stored, its step and the CRC of its bits."""
        self.findings: list[Finding] = []
        self.judgements: list[tuple[int, Judgement]] = []
        self.calls: list[tuple[int, Call]] = []
        self.outputs: dict[str, Array] | None = None

    def run(self, other_inputs: Mapping[str, Array]) -> None:
        """A traced run, then untraced ones before and after `other_inputs`, in one memory."""
        try:
            self._memory = self._model.create_working_mem_handle()
            self._memory.allocate()
            self._watch = ArenaWatch(self._model.plan, self._memory)
            self._watch.poison()
            self._on_step(0)
            self.outputs = self._model.run_in(self._memory, self._fresh(), self._observe)
            self._on_step(None)
            self._judge_returned(self.outputs)
            self._replay_states()
            if self._strays and self._period > 1:
                self._blame_stray_writes()
            self._repeat("an untraced run", self._watch.poison)
            self._repeat(
                "a run after other inputs", lambda: self._model.run_in(self._memory, other_inputs)
            )
        except DeviceError:
            raise
        except TwinferError as error:
            if self.outputs is None:
                self._replay_states(error)
            is_state = isinstance(error, StateError) or isinstance(error.__cause__, StateError)
            position = min(len(self._log_ends), len(self._model.plan.steps) - 1)
            self._report(Kind.STATE if is_state else Kind.VALUE, position, None, str(error))
        self.findings += self._strays

    def _fresh(self) -> dict[str, Array]:
        """Copies, so that a backend which writes to its inputs cannot change the evidence."""
        return {name: array.copy() for name, array in self._inputs.items()}

    def _report(self, kind: Kind, position: int, stored: str | None, message: str) -> None:
        self.findings.append(self._naming.finding(kind, position, stored, message))

    def _observe(self, step: Step, handles: Sequence[TensorHandle]) -> None:
        position, network = len(self._log_ends), self._naming.network
        since = self._log[self._log_ends[-1] if self._log_ends else 0 :]
        if step.kind is StepKind.KERNEL and not any(call.name == "kernel" for call in since):
            unseen = self._naming.finding(Kind.STATE, position, None, "no kernel access is logged")
            self.findings.append(replace(unseen, verdict=Verdict.INCONCLUSIVE))
        # All inputs are written before any is seen, so an unread one may be gone by now.
        if step.kind is not StepKind.INPUT or network.readers[step.outputs[0]]:
            copies = [_copy(handle, blocking=position % 2 == 0) for handle in handles]
            self._on_step(None)
            for name, copy in zip(step.outputs, copies):
                self._checksums[name] = position, _checksum(copy)
            stored = list(zip(map(network.derivation, step.outputs), copies))
            declared = self._half_weights(step), self._winograd_sizes(step)
            for judgement in self._judge.step(stored, *declared):
                self._record(position, judgement)
        is_last = self._model.plan.steps[position + 1].kind is StepKind.OUTPUT
        self._strays += self._stray_writes(position, is_last or position % self._period == 0)
        self._log_ends.append(len(self._log))
        self._on_step(position + 1)

    def _stray_writes(self, position: int, sweeps: bool) -> Iterator[Finding]:
        step = self._model.plan.steps[position]
        written = step.outputs if position else (*self._naming.network.inputs, *step.outputs)
        for count, victim in self._watch.stray_writes(written, position, sweeps):
            where = f", over {self._naming.tensor(victim)!r}" if victim is not None else ""
            message = f"the step wrote {count} bytes outside its outputs{where}"
            yield self._naming.finding(Kind.VALUE, position, None, message)

    def _blame_stray_writes(self) -> None:
        """A sweep that covers several steps cannot tell which wrote, so watch each in a new run."""
        positions, found = itertools.count(), list[Finding]()
        self._watch.poison()
        self._model.run_in(
            self._memory,
            self._fresh(),
            lambda step, handles: found.extend(self._stray_writes(next(positions), sweeps=True)),
        )
        earlier = " (or one of the steps just before it did, in that run only)"
        self._strays = found or [replace(x, message=x.message + earlier) for x in self._strays]

    def _half_weights(self, step: Step) -> list[str]:
        rounded = self._model.optimized.half_weights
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
            nodes = judgement.nodes or self._model.plan.steps[position].origin
            details = (judgement.tensor, judgement.reason, judgement.worst, judgement.verdict)
            self.findings.append(Finding(Kind.VALUE, position, nodes, *details, judgement.pattern))

    def _judge_returned(self, outputs: Mapping[str, Array]) -> None:
        for name, array in outputs.items():
            self._record(self._output_positions[name], self._judge.returned(name, array))

    def _replay_states(self, ended_by: TwinferError | None = None) -> None:
        for backend in self._model.optimized.backends:
            backend.log = None
        last = len(self._model.plan.steps) - 1
        self.calls = [
            (min(bisect.bisect_right(self._log_ends, index), last), call)
            for index, call in enumerate(self._log)
        ]
        for index, message in replay(self._log, is_complete=ended_by is None):
            if ended_by and self._log[index].error:
                message += f": {ended_by}"
            position, call = self.calls[index]
            self._report(Kind.STATE, position, call.label or None, message)

    def _repeat(self, which: str, prepare: Callable[[], object]) -> None:
        assert self.outputs is not None
        had_findings = bool(self.findings or self._strays)
        prepare()
        for name, array in self._model.run_in(self._memory, self._fresh()).items():
            if array.tobytes() != self.outputs[name].tobytes():
                message = f"{which} gives other bits than the traced run"
                self.findings.append(
                    Finding(Kind.VALUE, self._output_positions[name], (), name, message)
                )
        if self.findings and not had_findings:
            prepare()
            self._find_unsteady_step(which)

    def _find_unsteady_step(self, which: str) -> None:
        """Watch one more run, and report the first tensor that it stores with other bits."""
        changed: list[str] = []

        def compare(step: Step, handles: Sequence[TensorHandle]) -> None:
            for name, handle in zip(step.outputs, handles):
                known = self._checksums.get(name)
                if known and known[1] != _checksum(_copy(handle, blocking=True)):
                    changed.append(name)

        self._model.run_in(self._memory, self._fresh(), compare)
        for name in changed[:1]:
            message = f"{which} gives other bits than the traced run, and they start at this step"
            self._report(Kind.VALUE, self._checksums[name][0], name, message)


def _checksum(array: Array) -> int:
    return zlib.crc32(array.ravel().view(np.uint8).data)


def _copy(handle: TensorHandle, blocking: bool) -> Array:
    """Both kinds of map take turns, so that a run exercises both."""
    elements = handle.map(blocking)
    copy = np.array(handle.wait() if elements is None else elements)
    handle.unmap()
    return copy
