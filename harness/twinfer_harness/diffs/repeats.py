"""Holds every untraced run, replays included, to the bits of a run that was judged."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from twinfer.api.compiled import CompiledModel
from twinfer.backends.plan import Home, StepKind
from twinfer.errors import OperandError, TwinferError
from twinfer.graph.types import Array
from twinfer.placement.strategies import ConstantMemoryStrategy
from twinfer_harness.diffs.paths import Copying, Resident
from twinfer_harness.diffs.trace import Trace, checksum, copy_of
from twinfer_harness.results.findings import Finding, Kind


@dataclass(frozen=True)
class _Turn:
    takes_others: bool
    """Whether it runs on the other inputs, and not on the judged ones."""
    is_poisoned: bool
    shift: int = 0
    spacing: int = 1


_TURNS = (
    # This one goes step by step, as the judged run did, and may be recorded.
    _Turn(takes_others=True, is_poisoned=True),
    _Turn(takes_others=False, is_poisoned=False),
    _Turn(takes_others=True, is_poisoned=True, shift=1),
    _Turn(takes_others=False, is_poisoned=True, spacing=2),
)
"""The inputs alternate, so that neither a result left in memory nor a recorded input passes."""


class Repeats:
    """The runs that follow `trace`. `before_run` is called as a sign of life."""

    def __init__(
        self, trace: Trace, other_inputs: Mapping[str, Array], before_run: Callable[[], None]
    ) -> None:
        self._trace, self._other_inputs, self._before_run = trace, other_inputs, before_run
        self.has_replayed = False

    def findings(self, path: Copying | Resident, locates: bool) -> list[Finding]:
        """Of the first run that differs. With `locates`, also the step at which it starts to."""
        expected: dict[bool, Mapping[str, Array]] = {False: self._trace.outputs}
        for turn in _TURNS:
            outputs = self._run(path, turn)
            self.has_replayed |= path.has_replayed
            wanted = expected.setdefault(turn.takes_others, outputs)
            if names := differing(outputs, wanted):
                first = (
                    "the first run on the same inputs" if turn.takes_others else "the traced run"
                )
                message = f"{path.latest_run} gives other bits than {first}"
                found = [
                    Finding(Kind.VALUE, path.output_positions[x], (), x, message) for x in names
                ]
                return [*self._locate(path, message), *found] if locates else found
            # Where nothing is replayed, the plain run has shown what the other turns would.
            if path.source and not turn.takes_others and not path.has_replayed:
                break
        return []

    def _run(self, path: Copying | Resident, turn: _Turn) -> dict[str, Array]:
        self._before_run()
        if turn.is_poisoned:
            path.arena.poison()
        inputs = self._other_inputs if turn.takes_others else self._trace.inputs
        try:
            return path.run(inputs, shift=turn.shift, spacing=turn.spacing)
        except OperandError:
            if not turn.takes_others:
                raise
            # The other inputs are only drawn, so they may have no result. Then no run may give one.
            return {name: np.empty(0) for name in self._trace.outputs}

    def _locate(self, failed: Copying | Resident, message: str) -> list[Finding]:
        """Repeat the runs with no memory reused, so that every tensor can be seen afterwards.

        Watching each step would end the replay. If the fault needs reused memory, or such a plan
        does not fit the device, nothing is found.
        """
        optimized = failed.model.optimized
        unshared = replace(optimized, options=replace(optimized.options, in_place=False))
        with contextlib.suppress(TwinferError):
            path = type(failed)(CompiledModel(unshared, strategy=ConstantMemoryStrategy()))
            path.run(self._trace.inputs)
            for turn in _TURNS:
                # No backend works in spaced arrays, so all tensors stay in working memory.
                outputs = self._run(path, replace(turn, spacing=2))
                if turn.takes_others:
                    continue
                for position, name in self._changed(path, outputs):
                    message += ", and they start at this step"
                    return [failed.naming.finding(Kind.VALUE, position, name, message)]
        return []

    def _changed(
        self, path: Copying | Resident, outputs: Mapping[str, Array]
    ) -> Iterator[tuple[int, str]]:
        """The position and name of each tensor that has other bits than in the traced run."""
        returned = {x: outputs[name] for name, x in path.naming.network.outputs.items()}
        for position, step in enumerate(path.plan.steps):
            if step.kind is StepKind.INPUT:
                handles = [path.memory.get_input_handle(step.guid)]
            else:
                handles = path.memory.get_working_mem_descriptor(step.guid).outputs
            for name, handle in zip(step.outputs, handles):
                is_ours = path.plan.tensors[name].home is not Home.CALLER
                values = copy_of(handle) if is_ours else returned.get(name)
                traced = self._trace.checksums.get(name)
                if values is not None and traced is not None and checksum(values) != traced:
                    yield position, name


def differing(outputs: Mapping[str, Array], expected: Mapping[str, Array]) -> list[str]:
    return [name for name, array in outputs.items() if array.tobytes() != expected[name].tobytes()]
