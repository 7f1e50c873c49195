"""A check's result with the outputs that it judged, to which other runs are then held."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from twinfer.graph.network import Network
from twinfer.graph.types import Array
from twinfer_harness.results.findings import Finding, Kind
from twinfer_harness.results.result import Result
from twinfer_harness.verdict import Verdict

Fault: TypeAlias = tuple[str, str]
"""The name of an output, and what is wrong with it."""


@dataclass(frozen=True)
class Judged:
    result: Result
    outputs: Mapping[str, Array]
    """Those of the traced run, in the network's order. There are none if it did not end."""

    @property
    def is_sound(self) -> bool:
        return bool(self.outputs) and self.result.verdict is not Verdict.DISAGREE

    def with_run(self, name: str, faults: Iterable[Fault]) -> Result:
        """The result with one more kind of run, whose faults stand at the steps of the outputs."""
        result, first = self.result, len(self.result.plan.steps) - len(self.outputs)
        positions = {output: at for at, output in enumerate(self.outputs, first)}
        found = [Finding(Kind.VALUE, positions[x], (), x, message) for x, message in faults]
        return replace(result, findings=[*result.findings, *found], runs=(*result.runs, name))


Check: TypeAlias = Callable[[Network, Mapping[str, Array] | None], Judged]
"""The three diffs of a network on some inputs."""


def have_same_bits(got: Array, expected: Array) -> bool:
    """`got` may have a small type, which a network holds in a wider one."""
    return got.shape == expected.shape and got.tobytes() == expected.astype(got.dtype).tobytes()
